"""The sizes of a decoder, from a checkpoint's config."""

from dataclasses import dataclass, replace

from trifocal_kernels.operands import DeltaShape, Norm
from trifocal_models.layers.mrope import MRope, read_mrope
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError, Json
from trifocal_models.loading.weights import Weights


@dataclass(frozen=True)
class DeltaNetConfig:
    layers: frozenset[int]  # that have a gated DeltaNet in the place of attention
    shape: DeltaShape

    def shape_per_rank(self, ranks: int) -> DeltaShape:
        shape = self.shape
        return replace(shape, key_heads=shape.key_heads // ranks, value_heads=shape.value_heads // ranks)


@dataclass(frozen=True)
class ExpertsConfig:
    layers: frozenset[int]  # that have a mixture of experts in the place of one MLP
    count: int
    active: int  # for each token
    width: int
    shared_width: int  # of the expert that every token takes, or 0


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
    gated_attention: bool = False
    zero_centered_norms: bool = False  # an RMSNorm's weight is stored less one
    deltanet: DeltaNetConfig | None = None
    experts: ExpertsConfig | None = None

    def kv_heads_per_rank(self, ranks: int) -> int:
        return max(1, self.kv_heads // ranks)


def read_norm(config: DecoderConfig, weights: Weights, name: str, width: int | None = None) -> Norm:
    """Read one of the decoder's RMSNorms, by default of the hidden states."""
    return weights.rms_norm(name, width or config.hidden_size, config.epsilon, config.zero_centered_norms)


def read_decoder_config(checkpoint: Checkpoint, defaults: Json) -> DecoderConfig:
    """Read the decoder's settings. `defaults` holds what the family assumes where a config is silent."""
    text = defaults | {key: value for key, value in checkpoint.text_config.items() if value is not None}
    if text.get("hidden_act", "silu") != "silu":
        raise CheckpointError(f"the decoder's activation {text['hidden_act']!r} is not supported")
    if text.get("use_sliding_window"):
        raise CheckpointError("sliding-window attention (use_sliding_window) is not supported")
    head_dim = text.get("head_dim") or text["hidden_size"] // checkpoint.heads
    layers = text["num_hidden_layers"]
    experts = _read_experts(text)
    has_dense_mlps = experts is None or len(experts.layers) < layers
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        mlp_size=text["intermediate_size"] if has_dense_mlps else 0,
        layers=layers,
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
        experts=experts,
    )


def _read_experts(text: Json) -> ExpertsConfig | None:
    count = text.get("num_experts") or text.get("num_local_experts")
    if not count:
        return None
    if not text.get("norm_topk_prob", True):
        raise CheckpointError("experts whose shares do not add up to one (norm_topk_prob false) are not supported")
    active = text["num_experts_per_tok"]
    if not 0 < active <= count:
        raise CheckpointError(f"num_experts_per_tok is {active}, but there are {count} experts")
    step = text.get("decoder_sparse_step", 1)
    layers = frozenset(range(step - 1, text["num_hidden_layers"], step)) - frozenset(text.get("mlp_only_layers", []))
    return ExpertsConfig(
        layers, count, active, text["moe_intermediate_size"], text.get("shared_expert_intermediate_size", 0)
    )
