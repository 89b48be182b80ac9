"""Which quantised checkpoints are taken, and how a rank's part is cut out of a weight.

`test_quantized_files.py` reads what the formats' own libraries wrote.
"""

import itertools
import json
import os
import random
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from tests.models.test_fine_tunes import in_one_file
from tests.models.test_loading import edit_json, load
from tests.support.quantized_twins import read_tensors, write_quantized
from tests.support.quantizers import awq, gptq
from tests.support.twins import weight_shapes, write_json
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.quantization import GROUP_MULTIPLE, NO_INPUT, WeightFormat, quantize_int4
from trifocal_kernels.reference import Kernels
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.parts import part_of, stack
from trifocal_models.loading.quantized.config import read_quantization
from trifocal_models.loading.quantized.stored import StoredWeight
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks

FORMATS = WeightFormat.INT4, WeightFormat.GROUPED_INT8, WeightFormat.FP8
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def quantization_of(folder, config, quantize=None):
    write_json(folder, "config.json", {"quantization_config": config})
    return read_quantization(Checkpoint(folder), quantize)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes, which is not supported; the supported methods are awq"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ("awq", "quantization_config is 'awq'"),
        (AWQ | {"version": "gemv"}, "awq and version 'gemv', which is not supported; it can be gemm"),
        (AWQ | {"bits": 8}, "bits 8"),
        (AWQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"bits": 3}, "gptq and bits 3, which is not supported; it can be 4 or 8"),
        (GPTQ | {"dynamic": {r"+:.*down_proj": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": ["down_proj"]}, "cannot read the quantization_config for gptq"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (compressed("nvfp4-pack-quantized", type="float"), "format 'nvfp4-pack-quantized'"),
        (compressed(num_bits=2), "num_bits 2"),
        (compressed(strategy="tensor_group"), "strategy 'tensor_group'"),
        (compressed(strategy="block"), "block_structure None"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
    ],
)
def test_a_scheme_that_no_reader_knows_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        quantization_of(tmp_path, config)


def test_the_flag_must_agree_with_the_checkpoint(tmp_path):
    assert {quantization_of(tmp_path, AWQ, flag).name for flag in (None, "awq", "marlin")} == {"awq"}
    for flag in "gptq", "fp8", "int8", "int4":
        with pytest.raises(CheckpointError, match=f"quantised with awq, so leave out --quantize {flag}"):
            quantization_of(tmp_path, AWQ, flag)
    with pytest.raises(CheckpointError, match="--quantize awq needs a checkpoint that is quantised so"):
        quantization_of(tmp_path, None, "awq")


def test_packed_tensors_without_a_config_are_named(qwen, tmp_path):
    def packed(tensors):
        return {name.replace("0.mlp.up_proj.weight", "0.mlp.up_proj.qweight"): each for name, each in tensors.items()}

    with pytest.raises(CheckpointError, match=r"up_proj is quantised, but config\.json has no quantization_config"):
        load(in_one_file(qwen, tmp_path, packed))


def test_compressed_tensors_first_name_for_its_settings(tmp_path):
    write_json(tmp_path, "config.json", {"compression_config": compressed()})
    assert read_quantization(Checkpoint(tmp_path)).name == "compressed-tensors"


@pytest.mark.parametrize("name", ["auto", "int8", "float8_e4m3fn"])
def test_a_dtype_that_nothing_computes_in_is_passed_over(internvl, tmp_path, name):
    def change(config):
        config["dtype"] = name
        config["llm_config"]["dtype"] = "bfloat16"

    edit_json(shutil.copytree(internvl, tmp_path / "copy") / "config.json", change)
    assert ModelConfig(Checkpoint(tmp_path / "copy")).stored_dtype == torch.bfloat16


def saved_again(source, folder, file_of, index=None):
    """Copy a checkpoint with each tensor in the file that `file_of` names. Return the folder."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*", "oracle"))
    tensors = read_tensors(source)
    files = {name: file_of(name) for name in tensors}
    for file in set(files.values()):
        save = torch.save if file.endswith(".bin") else save_file
        save({name: tensors[name].clone() for name in tensors if files[name] == file}, folder / file)
    if index:
        write_json(folder, index, {"weight_map": files})
    return folder


def assert_same_model(folder, source):
    def weights(folder):
        model = load(folder)
        return [each.parts[0].weight.widened() for layer in model.decoder.layers for each in layer.mlp.projections]

    torch.testing.assert_close(weights(folder), weights(source), rtol=0, atol=0)
    sizes = [ModelConfig(Checkpoint(each)).weight_bytes(torch.float16) for each in (folder, source)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("twin", "rest", "apart", "index"),
    [
        ("internvl", "pytorch_model.bin", "pytorch_model.bin", None),  # as LMDeploy saves
        ("internvl", "pytorch_model-1.bin", "pytorch_model-2.bin", "pytorch_model.bin.index.json"),
        ("qwen", "model.safetensors", "model_visual.safetensors", "model.safetensors.index.json"),
    ],
)
def test_weights_are_found_in_the_files_that_publishers_use(tmp_path, twin, rest, apart, index):
    source = write_quantized(tmp_path, twin, awq.quantize)
    folder = saved_again(source, tmp_path / "copy", lambda name: apart if "vis" in name else rest, index)
    assert_same_model(folder, source)


def test_a_pickle_cannot_run_code(qwen, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = saved_again(qwen, tmp_path / "copy", lambda name: "pytorch_model.bin")
    for content in {"lm_head.weight": MakesAFolder()}, [torch.ones(1)], {"state_dict": {"a": torch.ones(1)}}:
        torch.save(content, folder / "pytorch_model.bin")
        with pytest.raises(CheckpointError, match=r"cannot read .*pytorch_model\.bin: it holds more than"):
            load(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.slow
def test_a_tensor_that_the_index_leaves_out_is_read(tmp_path):
    """Without its g_idx a layer would load all the same, and be wrong."""
    index = "model.safetensors.index.json"
    source = write_quantized(tmp_path, "qwen", partial(gptq.quantize, desc_act=True))
    folder = saved_again(source, tmp_path / "copy", lambda name: "weights.safetensors", index)
    files = json.loads((folder / index).read_text())["weight_map"]
    write_json(folder, index, {"weight_map": {name: file for name, file in files.items() if "g_idx" not in name}})
    assert_same_model(folder, source)


def test_a_file_of_unused_weights_may_be_absent(tmp_path):
    index = "model.safetensors.index.json"
    source = write_quantized(tmp_path, "qwen3_5", partial(awq.quantize, modules_to_not_convert=["visual", "in_proj"]))
    folder = saved_again(source, tmp_path / "copy", lambda name: "model.safetensors", index)
    edit_json(folder / index, lambda content: content["weight_map"].update({"mtp.fc.weight": "mtp.safetensors"}))
    assert_same_model(folder, source)


def test_a_published_config_of_nvfp4_is_refused(real_metadata):
    with pytest.raises(CheckpointError, match="quantised with modelopt"):
        ModelConfig(Checkpoint(real_metadata("Qwen3.6-35B-A3B-NVFP4")))


def test_a_published_config_that_nests_its_settings(real_metadata):
    assert ModelConfig(Checkpoint(real_metadata("InternVL3-38B-AWQ"))).quantization.name == "awq"


@pytest.mark.parametrize(
    ("name", "ranks", "gigabytes"),
    [
        ("Qwen2-VL-2B-Instruct-AWQ", 2, 1.15),
        ("Qwen2.5-VL-7B-Instruct-AWQ", 4, 5.6),
        ("Qwen3-VL-30B-A3B-Thinking-FP8", 4, 31.6),  # each rank has 192 of an expert's inputs, in blocks of 128
    ],
)
def test_published_configs_stay_small_on_any_number_of_ranks(real_metadata, name, ranks, gigabytes):
    """No index of these is at hand, so the tensors' names follow from the format."""
    folder = real_metadata(name)
    if "FP8" in name:
        shutil.copy(real_metadata("Qwen3.5-0.8B") / "preprocessor_config.json", folder)
        edit_json(folder / "config.json", lambda config: config["text_config"].update(num_hidden_layers=1))
    stored = []
    for weight in weight_shapes(folder):
        if "visual" in weight or not weight.removesuffix(".weight").endswith("_proj"):
            stored.append(weight)
        elif "FP8" in name:
            stored += [weight, f"{weight}_scale_inv"]
        else:
            stored += [weight.removesuffix("weight") + tensor for tensor in ("qweight", "qzeros", "scales")]
    write_json(folder, "model.safetensors.index.json", {"weight_map": dict.fromkeys(stored, "")})

    def decoder_bytes(ranks):
        kernels = Kernels(torch.device("meta"), torch.bfloat16)
        decoder = ModelConfig(Checkpoint(folder), ranks).load(kernels).decoder
        tables = 2 * decoder.head.weight_bytes
        return tables + 48 * (decoder.weight_bytes - tables) if "FP8" in name else decoder.weight_bytes

    assert decoder_bytes(Ranks()) / 1e9 == pytest.approx(gigabytes, rel=0.01)
    assert decoder_bytes(Ranks(1, ranks)) * ranks / 1e9 == pytest.approx(gigabytes, rel=0.03)


def random_stored(draws, format, inputs, group_size, is_scattered):
    """Return a stored weight, and its values by the definition that the formats share."""
    weight = draws.quantized(5, inputs, format=format, group_size=group_size)
    if not is_scattered:
        return StoredWeight(weight), weight.widened()
    groups = torch.randperm(inputs, generator=draws.generator) // group_size
    codes = weight.codes.float()
    if format == WeightFormat.INT4:
        codes = torch.stack([codes % 16, codes // 16], dim=-1).flatten(1)[:, :inputs]
    zeros = 0 if weight.zeros is None else weight.zeros[:, groups]
    return StoredWeight(weight, groups), (codes - zeros) * weight.scales[:, groups]


@pytest.mark.parametrize(("format", "is_scattered"), list(itertools.product(FORMATS, [False, True])))
def test_each_ranks_part_has_the_stored_values_in_groups_that_the_kernels_take(format, is_scattered):
    choose = random.Random(0).choice
    draws = Inputs(Kernels(torch.device("cpu"), torch.float32), torch.float32)
    for _ in range(60):
        inputs = choose([27, 96, 135, 136, 384, 1000])
        group_size = choose([8, 16, 24, 32, 128, inputs])
        count = choose([1, 2, 3, 4, 8])
        ranks = Ranks(choose(range(count)), count)
        rows, columns = ranks.share(5), ranks.share(inputs)
        experts = [random_stored(draws, format, inputs, group_size, is_scattered) for _ in range(2)]
        stacked = stack([stored.part(rows, columns) for stored, _ in experts])

        groups = stacked.scales.shape[-1]
        assert groups == -(-stacked.columns // stacked.group_size)
        assert groups == 1 or stacked.group_size % GROUP_MULTIPLE == 0
        real = slice(0, max(0, inputs - columns.start))  # the others meet only zeros
        for index, (_, values) in enumerate(experts):
            part = stacked[index]
            assert torch.equal(part.widened()[:, real], part_of(values, rows, columns)[:, real])
            if part.order is not None:
                assert sorted(part.order[part.order != NO_INPUT].tolist()) == list(range(part.inputs))


def test_a_group_that_two_ranks_share_needs_no_order():
    weight = quantize_int4(torch.randn(4, 64 * 5), torch.float16)
    second = StoredWeight(weight).part(slice(0, 4), slice(160, 320))
    assert (second.order, second.group_size) == (None, 32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_four_bits_are_within_a_step_of_any_weight(dtype):
    torch.manual_seed(0)
    weight = torch.randn(6, 203) * 0.05
    weight[0] = 0
    weight[1] = weight[1].abs() + 1
    weight[2] = -weight[1]
    weight[3, 70] = 30
    rounded = quantize_int4(weight, dtype)
    steps = rounded.scales.float().repeat_interleave(rounded.group_size, 1)[:, :203]
    assert ((rounded.widened() - weight).abs() <= 1.5 * steps).all()
    assert not rounded.widened()[0].any()
    assert (rounded.widened() - weight)[4:].std() < 0.1 * 0.05
