"""Loading the adapters that requests choose among. `end_to_end/test_adapters.py` serves them."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.models.test_fine_tunes import edit_json, edit_tensors, train
from tests.support.oracle import Oracle
from tests.support.twins import TWINS
from trifocal_kernels.operands import NO_ADAPTER
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import ONE_RANK, Ranks

KERNELS = Kernels(torch.device("cpu"), torch.float32)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def load(base, ranks=ONE_RANK, merged=None, **folders):
    return ModelConfig(Checkpoint(base, adapter=merged, lora_modules=folders), ranks).load(KERNELS)


def projections(model):
    tower = model.tower
    found = [tower.patch_embedding, *tower.merger.layers]
    for block in tower.blocks:
        found += [block.qkv, block.output, block.up, block.down]
        found += block.deepstack_merger.layers if block.deepstack_merger else []
    for layer in model.decoder.layers:
        found += layer.mixer.projections + layer.mlp.projections
    return found


@pytest.mark.parametrize("family", TWINS)
def test_each_layer_of_each_rank_gives_what_it_gives_with_the_adapter_merged(family, request, tmp_path):
    """Merging is compared with PEFT in `test_fine_tunes.py`."""
    base = request.getfixturevalue(family)
    oracle = Oracle(base)
    kinds = torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d
    targets = [name for name, module in oracle.model.named_modules() if isinstance(module, kinds) and name != "lm_head"]
    train(oracle, tmp_path, target_modules=targets, rank_pattern={"k_proj": 7}, use_rslora=True)
    adapters = torch.tensor([0, NO_ADAPTER], dtype=torch.int32)
    for ranks in Ranks(0, 2), Ranks(1, 2):
        models = load(base, ranks, only=tmp_path), load(base, ranks, merged=tmp_path), load(base, ranks)
        changed = 0
        for chosen, merged, plain in zip(*map(projections, models), strict=True):
            x = torch.randn(2, plain.inputs)
            expected = torch.stack([merged.forward(KERNELS, x)[0], plain.forward(KERNELS, x)[1]])
            torch.testing.assert_close(chosen.forward(KERNELS, x, adapters), expected, atol=1e-4, rtol=1e-4)
            changed += not torch.allclose(expected[0], plain.forward(KERNELS, x)[0], atol=1e-2)
        assert changed > 15


def test_an_adapter_is_known_by_what_it_changes(qwen, tmp_path):
    targets = {"text": ["q_proj"], "vision": ["qkv"], "both": ["qkv", "o_proj"]}
    folders = {name: train(Oracle(qwen), tmp_path / name, target_modules=modules) for name, modules in targets.items()}
    model = load(qwen, **folders)
    assert (model.decoder.adapters, model.tower.adapters) == ({0, 2}, {1, 2})
    assert model.decoder.layers[0].mlp.gate_up.lora is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["merger"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_what_only_merging_can_do_is_refused_by_name(qwen, tmp_path, settings, named):
    train(Oracle(qwen), tmp_path, **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(CheckpointError, match=f"the adapter 'mine' has .*{re.escape(named)}.*--lora merges"):
        load(qwen, mine=tmp_path)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("model.layers.2.self_attn.o_proj.lora_A.weight", [4, 96]),  # no such layer
        ("model.layers.0.self_attn.k_proj.lora_A.weight", [4, 96]),  # no second factor
        ("model.language_model.layers.0.self_attn.q_proj.lora_A.weight", [4, 64]),  # of another model
    ],
)
def test_a_tensor_that_does_not_fit_is_named_with_its_adapter(qwen, tmp_path, name, shape):
    train(Oracle(qwen), tmp_path, target_modules=["q_proj"])
    extra = {f"base_model.model.{name}": torch.ones(shape)}
    edit_tensors(tmp_path / "adapter_model.safetensors", lambda tensors: tensors | extra)
    with pytest.raises(CheckpointError, match=f"the adapter 'mine'.*{re.escape(name)}"):
        load(qwen, mine=tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_adapter_that_diverged_is_refused(qwen, tmp_path, value):
    train(Oracle(qwen), tmp_path, target_modules=["q_proj"])
    name = "base_model.model.model.language_model.layers.1.self_attn.q_proj.lora_B.weight"
    edit_tensors(tmp_path / "adapter_model.safetensors", lambda tensors: tensors | {name: tensors[name] * value})
    with pytest.raises(CheckpointError, match=r"'mine': it has a NaN or an infinity for .*layers\.1\.self_attn\.q"):
        load(qwen, mine=tmp_path)


@pytest.mark.parametrize("change", [{"rank_pattern": ["q_proj"]}, {"r": -4, "use_rslora": True}, {"r": "four"}])
def test_a_config_that_gives_no_scale_is_refused(qwen, tmp_path, change):
    train(Oracle(qwen), tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=r"'mine': adapter_config\.json gives no r and lora_alpha"):
        load(qwen, mine=tmp_path)


def test_tensors_may_have_the_names_of_pefts_state_dict(qwen, tmp_path):
    oracle = Oracle(qwen)
    train(oracle, tmp_path, target_modules=["qkv", "o_proj"])
    saved = load(qwen, mine=tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor for name, tensor in oracle.model.state_dict().items() if ".lora_" in name}, file)
    adapters = torch.zeros(1, dtype=torch.int32)
    for layer, expected in zip(projections(load(qwen, mine=tmp_path)), projections(saved), strict=True):
        x = torch.randn(1, layer.inputs)
        assert torch.equal(layer.forward(KERNELS, x, adapters), expected.forward(KERNELS, x, adapters))
