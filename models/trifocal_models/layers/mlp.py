"""The decoder's gated MLP (SwiGLU)."""

from dataclasses import dataclass

from torch import Tensor

from trifocal_kernels.operands import Activation, Linear, Norm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.tensor_parallel import RowParallelLinear
from trifocal_models.loading.weights import Mlp, Weights


@dataclass(frozen=True)
class GatedMlp:
    """A `FeedForward`. A rank has a part of its width, padded with zeros to equal shares."""

    norm: Norm
    gate_up: Linear
    down: RowParallelLinear

    def forward(self, kernels: Kernels, x: Tensor) -> Tensor:
        """Return `x + down(silu(gate(norm(x))) * up(norm(x)))`. x: [tokens, hidden], which may be overwritten."""
        gated = kernels.linear(x, self.gate_up, self.norm)  # [tokens, mlp_size]
        return self.down.forward(kernels, gated, residual=x)

    @property
    def weight_count(self) -> int:
        return self.gate_up.weight_count + self.down.linear.weight_count

    @property
    def active_weight_count(self) -> int:
        return self.weight_count

    @property
    def routed_weight_count(self) -> int:
        return 0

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
        rows=[own, own],
        int8=config.int8,
    )
    down = weights.linear({f"{name}.down_proj": config.hidden_size}, width, bias=False, columns=own, int8=config.int8)
    return Mlp(gate_up, down)
