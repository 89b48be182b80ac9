"""Fine-tunes as transformers and PEFT save them."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.end_to_end.test_parity import TOLERANCE, assert_matches
from tests.support import twins
from tests.support.engines import chat, finished, greedy, running
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.twins import TWINS
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.model import ModelConfig

PROMPT, LENGTH = chat(picture(1, 100, 60), "What is in the picture?"), 6
TABLES = ["embed_tokens", "lm_head"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


async def assert_serves(folder, expected, prompt=PROMPT, **options):
    async with running(folder, dtype="float32", **options) as engine:
        assert_matches(await finished(engine, greedy(prompt, LENGTH)), expected)


def load(folder, adapter=None, dtype=torch.float32):
    return ModelConfig(Checkpoint(folder, adapter=adapter)).load(Kernels(torch.device("cpu"), dtype))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def renamed(rename):
    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return twins.write_qwen2_vl(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def save(oracle, folder, **options):
    oracle.model.save_pretrained(folder, **options)
    oracle.tokenizer.chat_template = Checkpoint(oracle.folder).chat_template
    oracle.tokenizer.save_pretrained(folder)
    oracle.processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", TWINS)
async def test_saved_by_transformers_with_old_and_with_new_names(family, request, tmp_path):
    oracle = Oracle(request.getfixturevalue(family))
    expected = oracle.greedy(PROMPT, LENGTH)
    for name, is_old in ("old", True), ("new", False):
        folder = save(oracle, tmp_path / name, save_original_format=is_old)
        assert "rope_parameters" in Checkpoint(folder).text_config
        await assert_serves(folder, expected)


@pytest.mark.parametrize(("family", "is_tied"), [("qwen2_5", False), ("qwen3", True), ("internvl", True)])
async def test_float16_with_an_enlarged_vocabulary(family, is_tied, request, tmp_path):
    oracle = Oracle(request.getfixturevalue(family), torch.float16)
    model, prompt = oracle.model, chat(picture(2), "Find the <word>.")
    oracle.tokenizer.add_tokens([*(f"<spare {index}>" for index in range(30)), "<word>"])
    assert len(oracle.tokenizer) > model.config.text_config.vocab_size
    torch.manual_seed(0)
    model.resize_token_embeddings(len(oracle.tokenizer), mean_resizing=False)
    if is_tied:
        model.config.tie_word_embeddings = True
        model.lm_head.weight = model.get_input_embeddings().weight
    decoder = load(save(oracle, tmp_path)).decoder
    assert (decoder.head is decoder.embeddings) == is_tied
    assert ModelConfig(Checkpoint(tmp_path)).stored_dtype == torch.float16
    expected = Oracle(tmp_path).greedy(prompt, LENGTH)
    assert len(oracle.tokenizer) - 1 in expected[0]
    await assert_serves(tmp_path, expected, prompt)


def test_the_template_and_the_image_settings_are_found_in_any_of_their_files(qwen, tmp_path):
    twins.write_json(tmp_path, "tokenizer_config.json", {"chat_template": [{"name": "default", "template": "third"}]})
    assert Checkpoint(tmp_path).chat_template == "third"
    (tmp_path / "chat_template.jinja").write_text("second")
    assert Checkpoint(tmp_path).chat_template == "second"
    twins.write_json(tmp_path, "chat_template.json", {"chat_template": "first"})
    assert Checkpoint(tmp_path).chat_template == "first"
    twins.write_json(tmp_path, "processor_config.json", {"image_processor": Checkpoint(qwen).image_config})
    assert Checkpoint(tmp_path).image_config == Checkpoint(qwen).image_config


def in_one_file(source, folder, change=dict):
    """The index of the shards stays behind, as when a model is saved over an earlier one."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    save_file(change(tensors), folder / "model.safetensors")
    return folder


def test_tied_weights_may_be_stored_under_the_heads_name(tied, tmp_path):
    decoder = load(
        in_one_file(tied, tmp_path, renamed(lambda name: name.replace("model.embed_tokens", "lm_head")))
    ).decoder
    assert decoder.head is decoder.embeddings
    assert torch.equal(decoder.head.parts[0].weight, load(tied).decoder.head.parts[0].weight)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantised_weight_is_named_though_the_config_is_silent(qwen, tmp_path, dtype):
    name = "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(CheckpointError, match=f"{name} is quantised"):
        load(in_one_file(qwen, tmp_path, lambda tensors: tensors | {name: tensors[name].to(dtype)}))


def test_a_damaged_pickle_of_weights_is_named(qwen, tmp_path):
    shutil.copytree(qwen, tmp_path, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match=r"cannot read .*pytorch_model\.bin"):
        load(tmp_path)


def train(oracle, folder, **settings):
    """Gives the oracle an adapter, of which everything that can be trained has moved, and saves it."""
    torch.manual_seed(0)
    oracle.model = get_peft_model(oracle.model, LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    with torch.no_grad():
        for parameter in oracle.model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.04
    oracle.model.save_pretrained(folder)
    return folder


def adapted_answer(base, folder, **settings):
    oracle = Oracle(base)
    train(oracle, folder, **settings)
    expected = _, ids, logprobs = oracle.greedy(PROMPT, LENGTH)
    unadapted = Oracle(base).score(PROMPT, ids)[-len(ids) :]
    assert np.abs(np.subtract(logprobs, unadapted)).max() > 30 * TOLERANCE
    return expected


ADAPTERS = {
    "qwen": {"target_modules": ["proj", "q_proj", "down_proj", *TABLES], "use_rslora": True},
    "qwen2_5": {
        "target_modules": "all-linear",
        "rank_pattern": {"qkv": 2, r"layers\.1\.mlp\..*": 7},
        "alpha_pattern": {"^model.visual.merger.mlp.0": 20, "v_proj": 1, "proj": 12},
    },
    "qwen3": {"target_modules": ["qkv", "proj", "pos_embed", "k_proj"], "modules_to_save": ["merger"], "bias": "all"},
    "qwen3_moe": {"target_modules": ["q_proj", "o_proj"], "modules_to_save": ["post_attention_layernorm"]},
    "qwen3_5": {"target_modules": "all-linear", "use_dora": True},
    "qwen3_5_moe": {"target_modules": r".*(in_proj_qkv|out_proj|shared_expert\.up_proj|shared_expert_gate)"},
    "internvl": {"target_modules": "all-linear", "modules_to_save": ["layernorm_after"], "bias": "lora_only"},
    "idefics": {"target_modules": ["patch_embedding", "fc1", "v_proj", "o_proj"], "lora_bias": True},
}


@pytest.mark.parametrize("family", TWINS)
async def test_a_merged_adapter_gives_the_answers_of_peft(family, request, tmp_path):
    base = request.getfixturevalue(family)
    await assert_serves(base, adapted_answer(base, tmp_path, **ADAPTERS[family]), lora=str(tmp_path))


@pytest.mark.parametrize("use_dora", [False, True])
async def test_two_ranks_merge_their_own_slices(idefics, tmp_path, use_dora):
    """This twin's MLP does not divide by two, so the last slice is padded."""
    targets = r".*(_proj|patch_embedding|position_embedding|embed_tokens|lm_head)"
    expected = adapted_answer(idefics, tmp_path, target_modules=targets, use_dora=use_dora, bias="all")
    await assert_serves(idefics, expected, lora=str(tmp_path), num_shard=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": TABLES, "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": TABLES, "ensure_weight_tying": True},
    ],
    ids=["embeddings", "each its own", "tied factors", "tied copies"],
)
async def test_an_adapter_on_tied_embeddings(tied, tmp_path, settings):
    await assert_serves(tied, adapted_answer(tied, tmp_path, **settings), lora=str(tmp_path))


def test_saved_embeddings_are_the_base_of_a_tied_head_too(tied, tmp_path):
    oracle = Oracle(tied)
    oracle.model.lm_head.weight.data += 1
    train(oracle, tmp_path, target_modules=["embed_tokens"])
    assert torch.equal(load(tied, tmp_path).decoder.head.parts[0].weight, oracle.model.lm_head.weight)


@pytest.fixture(scope="module")
def trained(qwen, tmp_path_factory):
    return train(Oracle(qwen), tmp_path_factory.mktemp("adapter"), target_modules=["qkv", "o_proj"])


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "adapter")


def adapted_weights(model):
    layers = model.decoder.layers[1].mixer.output.linear, model.tower.blocks[1].qkv
    return torch.cat([layer.parts[0].weight.flatten() for layer in layers])


def test_an_adapter_with_the_old_names(qwen, trained, adapter):
    def old_name(name):
        return "base_model.model." + twins.qwen_hub_name(name.removeprefix("base_model.model."))

    edit_tensors(file := adapter / "adapter_model.safetensors", renamed(old_name))
    assert load_file(file).keys().isdisjoint(load_file(trained / file.name))
    assert torch.equal(adapted_weights(load(qwen, adapter)), adapted_weights(load(qwen, trained)))


def test_an_adapter_with_the_original_names_of_internvl(internvl, tmp_path):
    names = "vision_model.encoder.layers.0.attn.qkv", "language_model.model.layers.0.self_attn.o_proj", "mlp1.3"

    def weights(model):
        layers = model.tower.blocks[0].qkv, model.decoder.layers[0].mixer.output.linear, model.tower.merger.layers[1]
        return [layer.parts[0].weight for layer in layers]

    before, tensors = weights(load(internvl)), {}
    for name, weight in zip(names, before, strict=True):
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.ones(1, weight.shape[1])
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.ones(weight.shape[0], 1)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    LoraConfig(r=1, lora_alpha=2).save_pretrained(tmp_path)
    assert all(map(torch.equal, weights(load(internvl, tmp_path)), [weight + 2 for weight in before]))


def test_a_merged_weight_is_rounded_once(qwen, trained):
    exact = adapted_weights(load(qwen, trained))
    assert torch.equal(adapted_weights(load(qwen, trained, torch.bfloat16)), exact.bfloat16())
    assert not torch.equal(exact, adapted_weights(load(qwen)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa' is not supported"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens is not supported"),
        ({"r": 8}, r"o_proj.lora_A.weight is \[4, 96\], but .* \[8, 96\]"),
        ({"lora_alpha": None}, "no r and lora_alpha for .*o_proj"),
        ({"use_dora": True}, "no lora_magnitude_vector beside .*o_proj"),
    ],
)
def test_an_adapters_setting_that_cannot_be_followed_is_named(qwen, adapter, change, message):
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        load(qwen, adapter)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("model.layers.2.self_attn.o_proj.lora_A.weight", [4, 96]),  # no such layer
        ("model.layers.0.self_attn.q_proj.lora_A.weight", [4, 96]),  # no second factor
        ("model.layers.0.self_attn.o_proj.lora_B.bias", [96]),  # no bias to add it to
        ("model.layers.0.self_attn.o_proj.lora_magnitude_vector", [96]),  # no use_dora
        ("lm_head.weight", [1000, 96]),  # another vocabulary
    ],
)
def test_an_adapters_tensor_that_does_not_fit_is_named(qwen, adapter, name, shape):
    extra = {f"base_model.model.{name}": torch.ones(shape)}
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors | extra)
    with pytest.raises(CheckpointError, match=re.escape(name)):
        load(qwen, adapter)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("adapter_config.json", lambda file: file.unlink(), "has no adapter_config.json"),
        ("adapter_model.safetensors", lambda file: file.rename(file.with_suffix(".bin")), ".bin file is not read"),
        ("adapter_model.safetensors", lambda file: file.write_bytes(b"short"), "cannot read .*adapter_model"),
        ("adapter_model.safetensors", lambda file: save_file({}, file), "has no tensors"),
    ],
)
def test_an_adapters_missing_or_damaged_file_is_named(qwen, adapter, name, damage, message):
    damage(adapter / name)
    with pytest.raises(CheckpointError, match=message):
        load(qwen, adapter)


def test_an_adapter_given_as_the_model_is_pointed_to_its_flag(trained):
    with pytest.raises(CheckpointError, match="is an adapter; give it as --lora"):
        load(trained)
