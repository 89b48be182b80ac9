"""Gated DeltaNet: a linear attention whose whole memory of a row is one matrix for each head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import DeltaRule, DeltaShape, ForwardContext, Norm, StateCache
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.cache_spec import CacheCapacity, CacheSpec, KeptDrafts
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.projection import Projection
from trifocal_models.layers.tensor_parallel import RowParallelLinear
from trifocal_models.loading.matrix import Matrix
from trifocal_models.loading.weights import Weights
from trifocal_models.ranks import Ranks

_FLOPS_PER_STATE_VALUE = 7  # a decay, and a multiply-add each to read at the key, to write, and to read at the query


@dataclass(frozen=True)
class GatedDeltaNet:
    """A `Mixer`. Under tensor parallelism a rank has some of the heads, and only their states."""

    norm: Norm
    inputs: Projection  # in the order of `DeltaShape.input_width`
    rule: DeltaRule
    output: RowParallelLinear

    flops_per_key = 0

    def forward(self, kernels: Kernels, x: Tensor, cache: StateCache, context: ForwardContext) -> Tensor:
        """Return `x + deltanet(norm(x))`. x: [tokens, hidden], which may be overwritten."""
        mixed = self.write_cache(kernels, x, cache, context)
        return self.output.forward(kernels, mixed, context.adapters, residual=x)

    def write_cache(self, kernels: Kernels, x: Tensor, cache: StateCache, context: ForwardContext) -> Tensor:
        assert context.states is not None
        projected = self.inputs.forward(kernels, x, context.adapters, self.norm)
        return kernels.gated_delta(projected, self.rule, cache, context.states)  # [tokens, value_heads * value_dim]

    def cache_spec(self, kernels: Kernels) -> CacheSpec:
        shape = self.rule.shape
        return CacheSpec(
            per_state=shape.state_values * torch.float32.itemsize,
            per_drafted_token=shape.input_width * kernels.activation_dtype.itemsize,
        )

    def new_cache(self, kernels: Kernels, capacity: CacheCapacity) -> StateCache:
        return kernels.new_state_cache(capacity.states, self.rule.shape, capacity.drafted_tokens)

    def keep_drafts(self, kernels: Kernels, cache: StateCache, kept: KeptDrafts) -> None:
        """Run the recurrence again over their saved inputs, which needs none of the large weights."""
        kernels.gated_delta(cache.draft_inputs.index_select(0, kept.indexes), self.rule, cache, kept.states)

    @property
    def projections(self) -> list[Projection]:
        return [self.inputs, self.output.linear]

    @property
    def flops_per_token(self) -> int:
        products = sum(projection.flops_per_row for projection in self.projections)
        return products + _FLOPS_PER_STATE_VALUE * self.rule.shape.state_values

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, layer_name: str) -> "GatedDeltaNet":
        assert config.deltanet is not None
        name = f"{layer_name}.linear_attn"
        ranks = weights.ranks
        hidden = config.hidden_size
        shape = config.deltanet.shape
        own_channels = _own_channels(shape, ranks)
        own_heads = ranks.share(shape.value_heads)
        own_values = ranks.share(shape.value_heads, shape.value_dim)

        def read_rows(projection: str, outputs: int, own: slice | None = None) -> Matrix:
            return weights.matrix(f"{name}.{projection}", outputs, hidden, bias=False, rows=own)

        def in_float32(tensor: Tensor) -> Tensor:
            return tensor.to(weights.kernels.device, torch.float32, copy=True).contiguous()

        projections = [
            read_rows("in_proj_qkv", shape.channels).select(own_channels),
            read_rows("in_proj_z", shape.output_width, own_values),
            read_rows("in_proj_b", shape.value_heads, own_heads),
            read_rows("in_proj_a", shape.value_heads, own_heads),
        ]
        convolution = weights.tensor(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)[:, 0]
        rule = DeltaRule(
            config.deltanet.shape_per_rank(ranks.count),
            convolution=in_float32(convolution[own_channels].T),
            decay_rates=in_float32(weights.tensor(f"{name}.A_log", shape.value_heads, part=(own_heads,))).exp(),
            step_biases=in_float32(weights.tensor(f"{name}.dt_bias", shape.value_heads, part=(own_heads,))),
            norm=weights.rms_norm(f"{name}.norm", shape.value_dim, config.epsilon),  # which is never zero-centred
        )
        output = weights.linear({f"{name}.out_proj": hidden}, shape.output_width, bias=False, columns=own_values)
        return cls(
            norm=read_norm(config, weights, f"{layer_name}.input_layernorm"),
            inputs=weights.pack(*projections),
            rule=rule,
            output=RowParallelLinear(output, ranks),
        )


def _own_channels(shape: DeltaShape, ranks: Ranks) -> Tensor:
    """Return this rank's channels of the queries, the keys and the values."""
    key_width = shape.key_heads * shape.key_dim
    parts = torch.arange(shape.channels).split([key_width, key_width, shape.output_width])
    return torch.cat([part[ranks.share(len(part))] for part in parts])
