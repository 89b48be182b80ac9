"""Grouped-query self-attention with M-RoPE, over a paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import ForwardContext, KvCache, Norm, QkNorm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.cache_spec import CacheCapacity, CacheSpec, KeptDrafts
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.projection import Projection
from trifocal_models.layers.tensor_parallel import RowParallelLinear
from trifocal_models.loading.matrix import Matrix
from trifocal_models.loading.weights import Weights


@dataclass(frozen=True)
class Attention:
    """A `Mixer`. Under tensor parallelism a rank has some of the heads, and caches only their keys and values."""

    norm: Norm
    qkv: Projection
    qk_norm: QkNorm | None
    gate: Projection | None  # of the heads' outputs
    output: RowParallelLinear
    kv_heads: int  # on this rank
    head_dim: int

    def forward(self, kernels: Kernels, x: Tensor, cache: KvCache, context: ForwardContext) -> Tensor:
        """Return `x + attention(norm(x))`. x: [tokens, hidden], which may be overwritten."""
        qkv = self.write_cache(kernels, x, cache, context)
        attended = kernels.attend(qkv, cache, context.attention)  # [tokens, heads * head_dim]
        if self.gate is not None:
            kernels.sigmoid_gate(attended, self.gate.forward(kernels, x, context.adapters, self.norm))
        return self.output.forward(kernels, attended, context.adapters, residual=x)

    def write_cache(self, kernels: Kernels, x: Tensor, cache: KvCache, context: ForwardContext) -> Tensor:
        qkv = self.qkv.forward(kernels, x, context.adapters, self.norm)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        kernels.rotate_and_cache(qkv, context.rotation, cache, context.slot_mapping, self.qk_norm)
        return qkv

    def cache_spec(self, kernels: Kernels) -> CacheSpec:
        return CacheSpec(per_token=2 * self.kv_heads * self.head_dim * kernels.dtype.itemsize)

    def new_cache(self, kernels: Kernels, capacity: CacheCapacity) -> KvCache:
        return kernels.new_cache(capacity.pages, capacity.page_size, self.kv_heads, self.head_dim, kernels.dtype)

    def keep_drafts(self, kernels: Kernels, cache: KvCache, kept: KeptDrafts) -> None:
        """Do nothing: their keys and values are in the pages already."""

    @property
    def projections(self) -> list[Projection]:
        return [projection for projection in (self.qkv, self.gate, self.output.linear) if projection]

    @property
    def flops_per_token(self) -> int:
        return sum(projection.flops_per_row for projection in self.projections)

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

        def read(projection: str, outputs: int, own: slice) -> Matrix:
            return weights.matrix(f"{name}.{projection}", outputs, hidden, bias=config.qkv_bias, rows=own)

        gate = None
        if config.gated_attention:  # each head's gate is stored after its query
            both = read("q_proj", 2 * query_width, ranks.share(config.heads, 2 * head_dim))
            query_rows, gate_rows = torch.arange(both.outputs).view(-1, 2, head_dim).unbind(1)
            queries = both.select(query_rows.flatten())
            gate = weights.pack(both.select(gate_rows.flatten()))
        else:
            queries = read("q_proj", query_width, own_queries)
        qkv = weights.pack(queries, read("k_proj", key_width, own_keys), read("v_proj", key_width, own_keys))
        output = weights.linear({f"{name}.o_proj": hidden}, query_width, bias=config.output_bias, columns=own_queries)
        return cls(norm, qkv, qk_norm, gate, RowParallelLinear(output, ranks), kv_heads, head_dim)
