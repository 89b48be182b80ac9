import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Weights
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks
from trifocal_models.vision.budget import FlopsBudget

CPU = torch.device("cpu")


def load(folder, kernels=None):
    return ModelConfig(Checkpoint(folder)).load(kernels or Kernels(CPU, torch.float32))


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "copy")


@pytest.mark.parametrize("name", ["Qwen2-VL-2B-Instruct", "Qwen2-VL-7B-Instruct", "Qwen2.5-VL-3B-Instruct"])
def test_real_configs_take_exactly_the_weights_in_their_indexes(real_metadata, name):
    """Loading raises on a missing or an unknown name. The index has no shapes, but its total size checks them."""
    folder, sizes = real_metadata(name), []
    tensor = Weights.tensor

    def counting(self, name, *shape, **part):
        sizes.append(math.prod(shape))
        return tensor(self, name, *shape, **part)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Weights, "tensor", counting)
        model = load(folder, Kernels(torch.device("meta"), torch.bfloat16))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert (len(sizes), 2 * sum(sizes)) == (len(index["weight_map"]), index["metadata"]["total_size"])
    assert (model.decoder.head is model.decoder.embeddings) == ("7B" not in name)


def test_a_checkpoint_saved_by_transformers_loads_the_same(qwen, copy):
    for file in copy.glob("model*"):
        file.unlink()
    AutoModelForImageTextToText.from_pretrained(qwen).save_pretrained(copy, save_original_format=False)
    assert "text_config" in Checkpoint(copy).config
    old, new = load(qwen), load(copy)
    assert torch.equal(old.decoder.mrope.frequencies, new.decoder.mrope.frequencies)
    assert torch.equal(old.decoder.mrope.axes, new.decoder.mrope.axes)
    assert torch.equal(old.decoder.layers[1].mixer.qkv.parts[0].weight, new.decoder.layers[1].mixer.qkv.parts[0].weight)
    assert torch.equal(old.tower.merger.layers[1].parts[0].weight, new.tower.merger.layers[1].parts[0].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks the weight decoder.layers.2"),
        ({"num_hidden_layers": 1}, "config does not: model.layers.1"),
        ({"intermediate_size": 100}, r"gate_proj.weight is \[136, 96\], but the config implies \[100, 96\]"),
        ({"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}, "LlavaForConditionalGeneration"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"rope_scaling": {"type": "yarn", "mrope_section": [2, 5, 5]}}, "'yarn' is not supported"),
        ({"vocab_size": None}, "config.json lacks 'vocab_size'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(copy, change, message):
    edit_json(copy / "config.json", lambda config: config.update(change))
    with pytest.raises(CheckpointError, match=message):
        load(copy)


@pytest.mark.parametrize(
    ("flag", "neutral"),
    [("do_rescale", {"rescale_factor": 1}), ("do_normalize", {"image_mean": [0] * 3, "image_std": [1] * 3})],
)
@torch.inference_mode()
def test_a_step_that_the_image_processor_turns_off_is_left_out(copy, flag, neutral):
    def embeddings(change):
        edit_json(copy / "preprocessor_config.json", lambda config: config.update(change))
        pixels, budget = torch.arange(28 * 28 * 3).view(1, 28, 28, 3).to(torch.uint8), FlopsBudget()
        budget.left, progress = 1e18, load(copy).tower.encode([pixels], budget)
        with pytest.raises(StopIteration) as finished:
            while True:
                next(progress)
        return finished.value.value[0]

    usual, without, neutralized = map(embeddings, [{}, {flag: False}, {flag: True} | neutral])
    assert torch.equal(without, neutralized) and not torch.equal(without, usual)


def test_an_adapters_digest_is_of_the_files_that_are_read(qwen, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    before = Checkpoint(qwen, adapter=tmp_path).adapter_digest
    (tmp_path / "adapter_1").mkdir()
    assert Checkpoint(qwen, adapter=tmp_path).adapter_digest == before != Checkpoint(qwen).adapter_digest


def test_a_damaged_weight_file_is_named(copy):
    file = copy / "model-00002-of-00002.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match=file.name):
        load(copy)


def test_a_weight_that_only_the_index_has_is_named(copy):
    file = copy / "model-00002-of-00002.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name, _ = tensors.popitem()
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match=name):
        load(copy)


SIZES_72B = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}


def as_72b(folder):
    """The 7B's files with the 72B's sizes."""
    edit_json(folder / "config.json", lambda config: config.update(SIZES_72B, intermediate_size=29568))

    def add_layers(index):
        names = [name for name in index["weight_map"] if name.startswith("model.layers.0.")]
        index["weight_map"] |= {name.replace(".0.", f".{layer}."): "" for name in names for layer in range(80)}

    edit_json(folder / "model.safetensors.index.json", add_layers)
    return folder


@pytest.mark.parametrize(("size", "counts"), [("7B", [1, 2, 4, 28]), ("72B", [1, 2, 4, 8, 16, 32, 64])])
def test_each_rank_holds_its_share_of_the_decoder(real_metadata, size, counts):
    folder = real_metadata("Qwen2-VL-7B-Instruct")
    checkpoint = Checkpoint(as_72b(folder) if size == "72B" else folder)
    assert checkpoint.rank_counts == counts

    def held(ranks):
        decoder = ModelConfig(checkpoint, ranks).load(Kernels(torch.device("meta"), torch.bfloat16)).decoder
        linears = [decoder.embeddings, decoder.head]
        for layer in decoder.layers:
            linears += [layer.mixer.qkv, layer.mixer.output.linear, layer.mlp.gate_up, layer.mlp.down.linear]
        total = sum(linear.parts[0].weight.nbytes for linear in linears)
        assert decoder.weight_bytes == total
        return total

    whole = held(Ranks())
    assert whole / 2e9 == pytest.approx({"7B": 7.6, "72B": 72.7}[size], abs=0.1)
    for count in {2, 4, 8} & set(counts):
        assert held(Ranks(0, count)) == held(Ranks(count - 1, count)) == whole / count


def test_a_rank_count_that_cannot_work_is_refused_with_those_that_can(real_metadata):
    with pytest.raises(CheckpointError, match=r"8 shards cannot split .* 28 heads .* 1, 2, 4, 28"):
        ModelConfig(Checkpoint(real_metadata("Qwen2-VL-7B-Instruct")), Ranks(0, 8))
