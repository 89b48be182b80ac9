"""The sizes and rotary layout of a Llama-like decoder, from a checkpoint's config."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, Json


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    epsilon: float
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    tied_head: bool
    frequencies: Tensor  # [head_dim / 2]
    axes: Tensor  # [head_dim / 2]: the row of `position_ids` that each frequency follows
    int8: bool = False  # the layers and the head are quantised as they are read

    def kv_heads_per_rank(self, ranks: int) -> int:
        return max(1, self.kv_heads // ranks)


def read_decoder_config(checkpoint: Checkpoint, defaults: Json) -> DecoderConfig:
    """`defaults` holds what the family assumes where a config is silent."""
    text = defaults | {key: value for key, value in checkpoint.text_config.items() if value is not None}
    if text.get("hidden_act", "silu") != "silu":
        raise CheckpointError(f"the decoder's activation {text['hidden_act']!r} is not supported")
    if text.get("use_sliding_window"):
        raise CheckpointError("sliding-window attention (use_sliding_window) is not supported")
    heads, kv_heads = checkpoint.head_counts
    head_dim = text.get("head_dim") or text["hidden_size"] // heads
    rope = {"rope_theta": text["rope_theta"]} | text.get("rope_scaling", {}) | text.get("rope_parameters", {})
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        mlp_size=text["intermediate_size"],
        layers=text["num_hidden_layers"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_length=text["max_position_embeddings"],
        epsilon=text["rms_norm_eps"],
        qkv_bias=text.get("qkv_bias") or text.get("attention_bias", False),
        output_bias=text.get("attention_bias", False),
        qk_norm=text.get("qk_norm", False),
        tied_head=checkpoint.config.get("tie_word_embeddings") or text.get("tie_word_embeddings", False),
        frequencies=_scaled(rotary_frequencies(rope["rope_theta"], head_dim), rope),
        axes=torch.tensor(_axes(text | rope, head_dim // 2), dtype=torch.int32),
    )


def rotary_frequencies(theta: float, dimensions: int) -> Tensor:  # [dimensions / 2]
    return 1.0 / theta ** (torch.arange(0, dimensions, 2, dtype=torch.float32) / dimensions)


def _axes(rope: Json, count: int) -> list[int]:
    sections = rope.get("mrope_section") or [count]
    if sum(sections) != count:
        raise CheckpointError(f"mrope_section {sections} does not add up to half of the head size {2 * count}")
    if rope.get("mrope_interleaved"):  # time, height and width take turns, and time has what is left
        return [index % 3 if index // 3 < sections[index % 3] else 0 for index in range(count)]
    return [axis for axis, length in enumerate(sections) for _ in range(length)]


def _scaled(frequencies: Tensor, rope: Json) -> Tensor:
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default" | "mrope" | "dynamic":  # the last changes nothing within the context
            return frequencies
        case "llama3":  # slows the frequencies that turn only a few times in the original context
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            return torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1))
        case other:
            raise CheckpointError(f"the rotary scaling {other!r} is not supported")
