"""The decoder's gated MLP (SwiGLU)."""

from dataclasses import dataclass

from torch import Tensor

from trifocal_kernels.operands import Activation, Linear, Norm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.layers.tensor_parallel import RowParallelLinear
from trifocal_models.loading.weights import Weights


@dataclass(frozen=True)
class GatedMlp:
    """The decoder's SwiGLU MLP. A rank has a part of its width, padded with zeros to equal shares."""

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

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, layer_name: str) -> "GatedMlp":
        name = f"{layer_name}.mlp"
        own = weights.ranks.share(config.mlp_size)
        norm = weights.rms_norm(f"{layer_name}.post_attention_layernorm", config.hidden_size, config.epsilon)
        gate_up = weights.linear(
            {f"{name}.gate_proj": config.mlp_size, f"{name}.up_proj": config.mlp_size},
            config.hidden_size,
            Activation.GATED_SILU,
            bias=False,
            rows=[own, own],
            int8=config.int8,
        )
        down = weights.linear(
            {f"{name}.down_proj": config.hidden_size}, config.mlp_size, bias=False, columns=own, int8=config.int8
        )
        return cls(norm, gate_up, RowParallelLinear(down, weights.ranks))
