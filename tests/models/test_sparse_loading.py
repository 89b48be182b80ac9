"""Loading Qwen3.5 and the mixtures of experts."""

import json
import math
import shutil

import pytest
import torch

from tests.models.test_loading import edit_json, load
from tests.support import sparse_twins
from tests.support.twins import weight_shapes, write_json
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Weights
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks

META = Kernels(torch.device("meta"), torch.bfloat16)
# Billions of weights in the decoder and of those that a token meets, and the MiB of a state's matrices.
REAL = {
    "Qwen3.5-0.8B": (0.75, 0.75, 18),
    "Qwen3.5-27B": (26.9, 25.6, 144),
    "Qwen3.5-35B-A3B": (34.7, 2.9, 60),
    "Qwen3.5-122B-A10B-FP8": (122.1, 9.0, 144),
    "Qwen3.6-35B-A3B-NVFP4": (34.7, 2.9, 60),
    "Qwen3-VL-30B-A3B-Thinking": (30.5, 3.0, 0),
    "Qwen3-VL-30B-A3B-Thinking-FP8": (30.5, 3.0, 0),
}


@pytest.mark.parametrize("name", REAL)
def test_real_configs_take_exactly_the_weights_of_transformers_and_of_their_indexes(real_metadata, name, monkeypatch):
    """A quantised checkpoint's config stands for its 16-bit original. Loading raises on a missing or unknown name."""
    folder = real_metadata(name)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config", None))
    if not (folder / "preprocessor_config.json").exists():
        shutil.copy(real_metadata("Qwen3.5-0.8B") / "preprocessor_config.json", folder)
    shapes = weight_shapes(folder)
    index = Checkpoint(folder).read_json("model.safetensors.index.json")
    if not index:
        write_json(folder, "model.safetensors.index.json", {"weight_map": dict.fromkeys(shapes, "")})

    read = {}

    def noting(weights, name, *shape, usual=Weights.tensor, **part):
        read[name] = shape
        return usual(weights, name, *shape, **part)

    monkeypatch.setattr(Weights, "tensor", noting)
    config = ModelConfig(Checkpoint(folder))
    decoder = config.load(META).decoder
    if decoder.head is decoder.embeddings:
        read["decoder.embed_tokens.weight"] = read.pop("lm_head.weight")
    assert read == {config.family.rename(name): tuple(shape) for name, shape in shapes.items()}
    if index:
        assert 2 * sum(map(math.prod, read.values())) == index["metadata"]["total_size"]
    weights, active, state_mib = REAL[name]
    assert (decoder.weight_bytes / 2e9, decoder.bytes_read_per_step / 2e9) == pytest.approx((weights, active), abs=0.06)
    assert state_mib <= decoder.cache_bytes_per_state / 2**20 <= 1.08 * state_mib

    for count in {2, 8} & set(config.checkpoint.rank_counts):
        share = ModelConfig(config.checkpoint, Ranks(count - 1, count)).load(META).decoder
        assert share.weight_bytes == pytest.approx(decoder.weight_bytes / count, rel=0.03)
        assert share.cache_bytes_per_state == decoder.cache_bytes_per_state / count


def test_ranks_must_divide_the_recurrent_heads_too(real_metadata):
    assert Checkpoint(real_metadata("Qwen3.5-27B")).rank_counts == [1, 2, 4, 8]


@pytest.mark.parametrize("width", [27, 48, 96], ids=["odd", "a square gate_up_proj", "a square down_proj"])
def test_experts_load_the_same_however_they_are_stored(tmp_path, width):
    stacks = []
    for stored in dict, sparse_twins.with_experts_transposed, sparse_twins.with_a_tensor_for_each_expert:
        (folder := tmp_path / stored.__name__).mkdir()
        checkpoint = Checkpoint(sparse_twins.write_qwen3_vl_moe(folder, stored, moe_intermediate_size=width))
        model = ModelConfig(checkpoint, Ranks(1, 2)).load(Kernels(torch.device("cpu"), torch.float32))
        experts = model.decoder.layers[2].mlp.experts
        stacks.append(torch.cat([experts.gate_up.weight.flatten(), experts.down.weight.flatten()]))
    assert torch.equal(stacks[0], stacks[1]) and torch.equal(stacks[0], stacks[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}, "'sliding_attention'"),
        ({"layer_types": ["linear_attention"] * 3}, "no full_attention"),
        ({"layer_types": ["full_attention"] * 3}, "lacks the weight decoder.layers.0.self_attn"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"num_experts_per_tok": 11}, "num_experts_per_tok is 11, but there are 10"),
        ({"num_experts": 9}, r"experts\.9\.|gate.weight is \[10, 96\]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(qwen3_5_moe, tmp_path, change, message):
    folder = shutil.copytree(qwen3_5_moe, tmp_path / "copy")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(change))
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_without_layer_types_every_nth_layer_has_attention(qwen3_5, tmp_path):
    config = json.loads((qwen3_5 / "config.json").read_text())
    config["text_config"] |= {"layer_types": None, "full_attention_interval": 2}
    write_json(tmp_path, "config.json", config)
    assert ModelConfig(Checkpoint(tmp_path)).decoder.deltanet.layers == {0, 2}
