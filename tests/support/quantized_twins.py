"""Quantised twins, whose tensors the formats' own libraries pack and widen. Nothing here is Trifocal's code.

    folder = write_quantized(tmp_path, "qwen", partial(awq.quantize, group_size=32))

`folder / "oracle"` has the same model in plain float32, which is where `Oracle(folder)` looks.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file

from tests.support import sparse_twins, twins
from tests.support.sparse_twins import save
from tests.support.twins import write_json

# Libraries want whole groups. Most widths here are odd multiples of 32, so that a group of 32 straddles two ranks.
MLP = {"intermediate_size": 160}
QWEN2_TEXT = MLP | {"num_key_value_heads": 4}  # AutoAWQ packs only multiples of 32 outputs
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 160}
QWEN2_VISION = {"depth": 2, "embed_dim": 64, "num_heads": 2, "mlp_ratio": 2, "hidden_size": 96}
QWEN3_VISION = twins.QWEN3_VISION | {"hidden_size": 64, "intermediate_size": 96}


def write_qwen3_vl(folder):
    twins.write_qwen3_vl_settings(folder, twins.QWEN3_TEXT | MLP, QWEN3_VISION)
    twins.write_weights(folder)


def write_qwen3_5(folder):
    sparse_twins.write_qwen3_5_settings(folder, sparse_twins.HYBRID_TEXT | MLP, sparse_twins.HYBRID_VISION)
    save(folder, sparse_twins.random_weights(folder, has_zero_centered_norms=True))


WRITERS = {
    "qwen": partial(twins.write_qwen2_vl, vision_config=QWEN2_VISION, vocab_size=320, **QWEN2_TEXT),
    "qwen_tied": partial(twins.write_qwen2_vl, tie_word_embeddings=True, **QWEN2_TEXT),
    "qwen2_5": twins.write_qwen2_5_vl,  # whose widths of 136 and 107 end inside a group
    "qwen3": write_qwen3_vl,
    "qwen3_moe": partial(
        sparse_twins.write_qwen3_vl_moe, stored=sparse_twins.with_a_tensor_for_each_expert, **MLP, **EXPERTS
    ),
    "qwen3_moe_inputs_first": partial(sparse_twins.write_qwen3_vl_moe, **MLP, **EXPERTS),
    "qwen3_5": write_qwen3_5,
    "qwen3_5_moe": partial(sparse_twins.write_qwen3_5_moe, shared_expert_intermediate_size=32, **EXPERTS),
    "internvl": partial(twins.write_internvl, sizes=QWEN2_TEXT),
    "idefics": twins.write_idefics3,  # whose width of 135 ends inside a word
}
NO_LINEAR_LAYER = re.compile(r"embed|\.mlp\.gate\.")


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def replace_tensors(folder, tensors):
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save(folder, {name: tensor.contiguous() for name, tensor in tensors.items()})


def linear_weights(tensors):
    """Return the matrices of the linear layers, and the stacks of fused experts, under their tensors' names.

    Some rows are given one sign, so that their zero points are the lowest and the highest code.
    """
    weights = {}
    for name, tensor in tensors.items():
        is_stack = tensor.dim() == 3 and ".experts." in name
        if is_stack or (tensor.dim() == 2 and not NO_LINEAR_LAYER.search(name)):
            weights[name] = weight = tensor.clone()
            weight[..., 1::23, :].abs_()
            weight[..., 12::23, :].abs_().neg_()
    return weights


def with_experts_fused(tensors):
    """transformers reads a tensor for each expert in only some families."""
    fused = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.experts\.\d", name)}
    for layer in {name.partition(".experts.")[0] for name in tensors.keys() - fused.keys()}:
        count = len(tensors[f"{layer}.gate.weight"])
        gate, up, down = (
            torch.stack([tensors[f"{layer}.experts.{expert}.{projection}_proj.weight"] for expert in range(count)])
            for projection in ("gate", "up", "down")
        )
        fused[f"{layer}.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        fused[f"{layer}.experts.down_proj"] = down
    return fused


def write_oracle(folder, widened):
    oracle = folder / "oracle"
    if oracle.exists():  # InternVL's, in transformers' layout
        widened = {
            name.replace("language_model.model", "model.language_model").removeprefix("language_model."): weight
            for name, weight in widened.items()
        }
    else:
        shutil.copytree(folder, oracle)
    tensors = with_experts_fused(read_tensors(oracle) | widened)
    replace_tensors(oracle, {name: tensor.float() for name, tensor in tensors.items()})


def write_quantized(folder, twin, quantize):
    """Write one of `WRITERS` into an empty folder, and quantise it with a function from `quantizers/`."""
    WRITERS[twin](folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = read_tensors(folder)
    weights = linear_weights(tensors)
    if "llm_config" in config:  # InternVL's authors quantise the language model alone, and leave the settings there
        weights = {name: weight for name, weight in weights.items() if name.startswith("language_model.")}

    quantized = quantize(weights)
    assert quantized.widened, "no layer was quantised"
    for name, widened in quantized.widened.items():
        assert (widened - weights[name]).norm() < 0.25 * widened.norm(), f"the library did not get {name} back"
    write_oracle(folder, quantized.widened)
    kept = {name: tensor for name, tensor in tensors.items() if name not in quantized.widened}
    replace_tensors(folder, quantized.tensors | kept)
    config.get("llm_config", config)["quantization_config"] = quantized.config
    write_json(folder, "config.json", config)
    return folder
