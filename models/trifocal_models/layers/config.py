"""The sizes of a Llama-like decoder, from a checkpoint's config."""

from dataclasses import dataclass

from trifocal_models.layers.mrope import MRope, read_mrope
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, Json


@dataclass(frozen=True)
class DecoderConfig:
    """Describes the whole decoder, before it is split over ranks."""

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
    mrope: MRope
    int8: bool = False  # the layers and the head are quantised as they are read

    def kv_heads_per_rank(self, ranks: int) -> int:
        return max(1, self.kv_heads // ranks)


def read_decoder_config(checkpoint: Checkpoint, defaults: Json) -> DecoderConfig:
    """Read the decoder's settings. `defaults` holds what the family assumes where a config is silent."""
    text = defaults | {key: value for key, value in checkpoint.text_config.items() if value is not None}
    if text.get("hidden_act", "silu") != "silu":
        raise CheckpointError(f"the decoder's activation {text['hidden_act']!r} is not supported")
    if text.get("use_sliding_window"):
        raise CheckpointError("sliding-window attention (use_sliding_window) is not supported")
    head_dim = text.get("head_dim") or text["hidden_size"] // checkpoint.heads
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        mlp_size=text["intermediate_size"],
        layers=text["num_hidden_layers"],
        heads=checkpoint.heads,
        kv_heads=checkpoint.kv_heads,
        head_dim=head_dim,
        context_length=text["max_position_embeddings"],
        epsilon=text["rms_norm_eps"],
        qkv_bias=text.get("qkv_bias") or text.get("attention_bias", False),
        output_bias=text.get("attention_bias", False),
        qk_norm=text.get("qk_norm", False),
        tied_head=checkpoint.config.get("tie_word_embeddings") or text.get("tie_word_embeddings", False),
        mrope=read_mrope(text, head_dim),
    )
