"""The decoder's gated MLP (SwiGLU)."""

from dataclasses import dataclass

from torch import Tensor

from trifocal_kernels.operands import Activation, ForwardContext, Norm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.projection import Projection
from trifocal_models.layers.tensor_parallel import RowParallelLinear
from trifocal_models.loading.weights import Mlp, Weights


@dataclass(frozen=True)
class GatedMlp:
    """A `FeedForward`. A rank has a part of its width, padded with zeros to equal shares."""

    norm: Norm
    gate_up: Projection
    down: RowParallelLinear

    expert_bytes = 0
    routed_bytes_per_token = 0

    def forward(self, kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        """Return `x + down(silu(gate(norm(x))) * up(norm(x)))`. x: [tokens, hidden], which may be overwritten."""
        gated = self.gate_up.forward(kernels, x, context.adapters, self.norm)  # [tokens, mlp_size]
        return self.down.forward(kernels, gated, context.adapters, residual=x)

    @property
    def projections(self) -> list[Projection]:
        return [self.gate_up, self.down.linear]

    @property
    def flops_per_token(self) -> int:
        return sum(projection.flops_per_row for projection in self.projections)

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, layer_name: str) -> "GatedMlp":
        norm = read_norm(config, weights, f"{layer_name}.post_attention_layernorm")
        gate_up, down = read_swiglu(config, weights, f"{layer_name}.mlp", config.mlp_size)
        return cls(norm, gate_up, RowParallelLinear(down, weights.ranks))


def read_swiglu(config: DecoderConfig, weights: Weights, name: str, width: int) -> Mlp:
    """Read this rank's part of the width of a gated MLP."""
    own = weights.ranks.share(width)
    gate_up = weights.linear(
        {f"{name}.gate_proj": width, f"{name}.up_proj": width},
        config.hidden_size,
        Activation.GATED_SILU,
        bias=False,
        rows=own,
    )
    down = weights.linear({f"{name}.down_proj": config.hidden_size}, width, bias=False, columns=own)
    return Mlp(gate_up, down)
