"""Qwen3.5's weights: gated DeltaNet in most layers, and gated attention with partial rotary in the others."""

from dataclasses import replace

from trifocal_kernels.operands import DeltaShape
from trifocal_models.families.qwen3_vl import model as qwen3_vl
from trifocal_models.layers.config import DecoderConfig, DeltaNetConfig, read_decoder_config
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, Json

UNUSED_WEIGHTS = ("mtp.",)  # a head that predicts several tokens, for drafts

rename = qwen3_vl.rename
vision_config = qwen3_vl.vision_config
Tower = qwen3_vl.Tower  # whose config lists no blocks for DeepStack


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    defaults = {
        "rope_theta": 1e4,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
        "partial_rotary_factor": 0.25,
        "qk_norm": True,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
    }
    config = read_decoder_config(checkpoint, defaults)
    text = checkpoint.text_config
    if not text.get("attn_output_gate", True):
        raise CheckpointError("attention without its gate (attn_output_gate false) is not supported")
    shape = DeltaShape(
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        taps=text["linear_conv_kernel_dim"],
    )
    deltanet = DeltaNetConfig(_recurrent_layers(text), shape)
    return replace(config, gated_attention=True, zero_centered_norms=True, deltanet=deltanet)


def _recurrent_layers(text: Json) -> frozenset[int]:
    count = text["num_hidden_layers"]
    kinds = text.get("layer_types")
    if not kinds:
        return frozenset(index for index in range(count) if (index + 1) % text.get("full_attention_interval", 4))
    if unknown := set(kinds) - {"linear_attention", "full_attention"}:
        raise CheckpointError(f"layers of the type {min(unknown)!r} are not supported")
    if "full_attention" not in kinds:
        raise CheckpointError("a decoder with no full_attention among its layer_types is not supported")
    return frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention")
