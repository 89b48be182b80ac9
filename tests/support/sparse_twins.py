"""Twins of the families with recurrent layers or with experts. Each stores its experts in another way."""

import torch
from safetensors.torch import save_file
from transformers import Qwen2Tokenizer

from tests.support.twins import QWEN3_TEXT, QWEN3_VISION, random_weight, weight_shapes, write_qwen3_vl_settings

EXPERTS = {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 27}
HYBRID_TEXT = {name: value for name, value in QWEN3_TEXT.items() if name not in ("rope_theta", "rope_scaling")} | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
HYBRID_VISION = QWEN3_VISION | {"depth": 2, "deepstack_visual_indexes": []}


def random_weights(folder, deviation=0.08, has_zero_centered_norms=False):
    """Return weights under transformers' names. A DeltaNet's decay is slow, so that a lost state shows."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in weight_shapes(folder).items():
        tensor = random_weight(name, shape, 0.5 if "conv1d" in name else deviation, generator)
        is_decoder_norm = "language_model" in name and name.endswith("norm.weight") and "linear_attn" not in name
        if name.endswith("A_log"):
            tensor = torch.linspace(-6, -2, len(tensor))
        elif has_zero_centered_norms and is_decoder_norm:
            tensor = tensor - 1
        tensors[name] = tensor
    return tensors


def with_a_tensor_for_each_expert(tensors):
    stored = {}
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition(".")
        if not layer.endswith(".experts"):
            stored[name] = tensor
            continue
        projections = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else ["down_proj"]
        for expert, fused in enumerate(tensor):
            for projection, part in zip(projections, fused.chunk(len(projections)), strict=True):
                stored[f"{layer}.{expert}.{projection}.weight"] = part.clone()
    return stored


def with_experts_transposed(tensors):
    return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}


def save(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_qwen3_vl_moe(folder, stored=with_experts_transposed, **text):
    """Its middle layer is dense. By default its experts are stored as the published ones are."""
    text = QWEN3_TEXT | EXPERTS | {"mlp_only_layers": [1]} | text
    write_qwen3_vl_settings(folder, text, QWEN3_VISION, model_type="qwen3_vl_moe")
    return save(folder, stored(random_weights(folder)))


def write_qwen3_5_settings(folder, text, vision, model_type="qwen3_5", **others):
    """All the files but the weights. transformers reads this family's vocabulary only from tokenizer.json."""
    write_qwen3_vl_settings(folder, text, vision, model_type=model_type, **others)
    Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))


def write_qwen3_5(folder):
    """With a tensor of the head for drafts, which the real ones have."""
    write_qwen3_5_settings(folder, HYBRID_TEXT, HYBRID_VISION)
    return save(folder, random_weights(folder, has_zero_centered_norms=True) | {"mtp.fc.weight": torch.ones(96, 192)})


def write_qwen3_5_moe(folder, **text):
    text = HYBRID_TEXT | EXPERTS | {"shared_expert_intermediate_size": 45} | text
    del text["intermediate_size"]
    write_qwen3_5_settings(folder, text, HYBRID_VISION, "qwen3_5_moe")
    return save(folder, with_a_tensor_for_each_expert(random_weights(folder, has_zero_centered_norms=True)))
