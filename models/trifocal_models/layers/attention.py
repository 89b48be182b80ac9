"""Grouped-query self-attention with M-RoPE, over a paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trifocal_kernels.operands import ForwardContext, KvCache, Linear, Norm, QkNorm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.cache_spec import CacheCapacity, CacheSpec, KeptDrafts
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.tensor_parallel import RowParallelLinear
from trifocal_models.loading.weights import Weights


@dataclass(frozen=True)
class Attention:
    """A `Mixer`. Under tensor parallelism a rank has some of the heads, and caches only their keys and values."""

    norm: Norm
    qkv: Linear
    qk_norm: QkNorm | None
    gate: Linear | None  # of the heads' outputs
    output: RowParallelLinear
    kv_heads: int  # on this rank
    head_dim: int

    def forward(self, kernels: Kernels, x: Tensor, cache: KvCache, context: ForwardContext) -> Tensor:
        """Return `x + attention(norm(x))`. x: [tokens, hidden], which may be overwritten."""
        qkv = self.write_cache(kernels, x, cache, context)
        attended = kernels.attend(qkv, cache, context.attention)  # [tokens, heads * head_dim]
        if self.gate is not None:
            kernels.sigmoid_gate(attended, kernels.linear(x, self.gate, self.norm))
        return self.output.forward(kernels, attended, residual=x)

    def write_cache(self, kernels: Kernels, x: Tensor, cache: KvCache, context: ForwardContext) -> Tensor:
        qkv = kernels.linear(x, self.qkv, self.norm)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        kernels.rotate_and_cache(qkv, context.rotation, cache, context.slot_mapping, self.qk_norm)
        return qkv

    def cache_spec(self, kernels: Kernels) -> CacheSpec:
        return CacheSpec(per_token=2 * self.kv_heads * self.head_dim * kernels.dtype.itemsize)

    def new_cache(self, kernels: Kernels, capacity: CacheCapacity) -> KvCache:
        return kernels.new_cache(capacity.pages, capacity.page_size, self.kv_heads, self.head_dim, kernels.dtype)

    def keep_drafts(self, kernels: Kernels, cache: KvCache, kept: KeptDrafts) -> None:
        """Do nothing: their keys and values are in the pages already."""

    @property
    def weight_count(self) -> int:
        return sum(linear.weight_count for linear in (self.qkv, self.gate, self.output.linear) if linear)

    @property
    def flops_per_token(self) -> int:
        return 2 * self.weight_count

    @property
    def flops_per_key(self) -> int:
        return 4 * self.output.linear.inputs  # a multiplication and an addition, for the key and for the value

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, layer_name: str) -> "Attention":
        name = f"{layer_name}.self_attn"
        ranks = weights.ranks
        hidden = config.hidden_size
        head_dim = config.head_dim
        query_width = config.heads * head_dim
        key_width = config.kv_heads * head_dim

        own_queries = ranks.share(config.heads, head_dim)
        # Where there are more ranks than key heads, several ranks have the same one.
        kv_heads = config.kv_heads_per_rank(ranks.count)
        first_kv_head = ranks.index * config.kv_heads // ranks.count
        own_keys = slice(first_kv_head * head_dim, (first_kv_head + kv_heads) * head_dim)

        norm = read_norm(config, weights, f"{layer_name}.input_layernorm")
        qk_norm = None
        if config.qk_norm:
            vectors = [read_norm(config, weights, f"{name}.{part}_norm", head_dim).weight for part in "qk"]
            qk_norm = QkNorm(torch.stack(vectors), config.epsilon)

        def read(projection: str, outputs: int, own: slice) -> _Projection:
            weight = weights.tensor(f"{name}.{projection}.weight", outputs, hidden, part=(own, slice(0, hidden)))
            bias = weights.tensor(f"{name}.{projection}.bias", outputs, part=(own,)) if config.qkv_bias else None
            return _Projection(weight, bias)

        def pack(*projections: _Projection) -> Linear:
            biases = [each.bias for each in projections if each.bias is not None]
            weight = torch.cat([each.weight for each in projections])
            return weights.pack(weight, torch.cat(biases).float() if biases else None, int8=config.int8)

        gate = None
        if config.gated_attention:  # each head's gate is stored after its query
            both = read("q_proj", 2 * query_width, ranks.share(config.heads, 2 * head_dim))
            queries = both.half_of_each_head(0, head_dim)
            gate = pack(both.half_of_each_head(1, head_dim))
        else:
            queries = read("q_proj", query_width, own_queries)
        qkv = pack(queries, read("k_proj", key_width, own_keys), read("v_proj", key_width, own_keys))
        output = weights.linear(
            {f"{name}.o_proj": hidden}, query_width, bias=config.output_bias, columns=own_queries, int8=config.int8
        )
        return cls(norm, qkv, qk_norm, gate, RowParallelLinear(output, ranks), kv_heads, head_dim)


class _Projection(NamedTuple):
    weight: Tensor  # [outputs, hidden]
    bias: Tensor | None  # [outputs]

    def half_of_each_head(self, half: int, head_dim: int) -> "_Projection":
        def select(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (-1, 2, head_dim))[:, half].flatten(0, 1)

        return _Projection(select(self.weight), None if self.bias is None else select(self.bias))
