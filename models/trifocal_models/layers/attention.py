"""Grouped-query self-attention with M-RoPE, over a paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import ForwardContext, KvCache, Linear, Norm, QkNorm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.layers.tensor_parallel import RowParallelLinear
from trifocal_models.loading.weights import Weights


@dataclass(frozen=True)
class Attention:
    """A `Mixer`. Under tensor parallelism a rank has some of the heads, and caches only their keys and values."""

    norm: Norm
    qkv: Linear
    qk_norm: QkNorm | None
    output: RowParallelLinear
    kv_heads: int  # on this rank
    head_dim: int

    def forward(self, kernels: Kernels, x: Tensor, cache: KvCache, context: ForwardContext) -> Tensor:
        """Return `x + attention(norm(x))`. x: [tokens, hidden], which may be overwritten."""
        qkv = kernels.linear(x, self.qkv, self.norm)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        kernels.rotate_and_cache(qkv, context.rotation, cache, context.slot_mapping, self.qk_norm)
        attended = kernels.attend(qkv, cache, context.attention)  # [tokens, heads * head_dim]
        return self.output.forward(kernels, attended, residual=x)

    def new_cache(self, kernels: Kernels, pages: int, page_size: int) -> KvCache:
        return kernels.new_cache(pages, page_size, self.kv_heads, self.head_dim, kernels.dtype)

    @property
    def weight_count(self) -> int:
        return self.qkv.weight_count + self.output.linear.weight_count

    @property
    def flops_per_key(self) -> int:
        return 4 * self.output.linear.inputs  # a multiplication and an addition, for the key and for the value

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, layer_name: str) -> "Attention":
        name = f"{layer_name}.self_attn"
        ranks = weights.ranks
        head_dim = config.head_dim
        query_width = config.heads * head_dim
        key_width = config.kv_heads * head_dim

        own_queries = ranks.share(config.heads, head_dim)
        # Where there are more ranks than key heads, several ranks have the same one.
        kv_heads = config.kv_heads_per_rank(ranks.count)
        first_kv_head = ranks.index * config.kv_heads // ranks.count
        own_keys = slice(first_kv_head * head_dim, (first_kv_head + kv_heads) * head_dim)

        qk_norm = None
        if config.qk_norm:
            vectors = [weights.activation_tensor(f"{name}.{part}_norm.weight", head_dim) for part in "qk"]
            qk_norm = QkNorm(torch.stack(vectors).float(), config.epsilon)
        norm = weights.rms_norm(f"{layer_name}.input_layernorm", config.hidden_size, config.epsilon)
        qkv = weights.linear(
            {f"{name}.q_proj": query_width, f"{name}.k_proj": key_width, f"{name}.v_proj": key_width},
            config.hidden_size,
            bias=config.qkv_bias,
            rows=[own_queries, own_keys, own_keys],
            int8=config.int8,
        )
        output = weights.linear(
            {f"{name}.o_proj": config.hidden_size},
            query_width,
            bias=config.output_bias,
            columns=own_queries,
            int8=config.int8,
        )
        return cls(norm, qkv, qk_norm, RowParallelLinear(output, ranks), kv_heads, head_dim)
