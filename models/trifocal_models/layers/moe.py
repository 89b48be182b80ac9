"""A mixture of experts: a router sends each token through a few of many small MLPs."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from trifocal_kernels.operands import Activation, Experts, Linear, Norm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.mlp import read_swiglu
from trifocal_models.loading.experts import read_experts
from trifocal_models.loading.weights import Weights
from trifocal_models.ranks import Ranks


class SharedExpert(NamedTuple):
    """The expert that every token takes, by a share that is not the router's."""

    share: Linear  # one output, before its sigmoid
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class MixtureOfExperts:
    """A `FeedForward`. Every rank routes alike and has a part of each expert's width, so all have the same work."""

    norm: Norm
    router: Linear
    experts: Experts
    shared: SharedExpert | None
    ranks: Ranks

    def forward(self, kernels: Kernels, x: Tensor) -> Tensor:
        """Return `x + experts(norm(x))`. x: [tokens, hidden], which may be overwritten."""
        normed = kernels.normalize(x, self.norm)
        logits = kernels.linear(normed, self.router)  # [tokens, experts]
        partial_sum = kernels.mix_experts(normed, logits, self.experts, residual=x if self.ranks.index == 0 else None)
        if self.shared is not None:
            gated = kernels.linear(normed, self.shared.gate_up)
            kernels.sigmoid_gate(gated, kernels.linear(normed, self.shared.share))
            partial_sum = kernels.linear(gated, self.shared.down, residual=partial_sum)
        return self.ranks.all_reduce(partial_sum)

    @property
    def weight_count(self) -> int:
        return self._weights_for_every_token + self.experts.count * self._weights_per_expert

    @property
    def active_weight_count(self) -> int:
        return self._weights_for_every_token + self.routed_weight_count

    @property
    def routed_weight_count(self) -> int:
        return self.experts.active * self._weights_per_expert

    @property
    def _weights_per_expert(self) -> int:
        return self.experts.gate_up.weight_count + self.experts.down.weight_count

    @property
    def _weights_for_every_token(self) -> int:
        return self.router.weight_count + sum(linear.weight_count for linear in self.shared or ())

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, layer_name: str) -> "MixtureOfExperts":
        assert config.experts is not None
        name = f"{layer_name}.mlp"
        sizes = config.experts
        hidden = config.hidden_size
        stacks = read_experts(weights, f"{name}.experts", sizes.count, hidden, sizes.width)
        experts = Experts(
            gate_up=weights.pack_stack(stacks.gate_up, Activation.GATED_SILU, int8=config.int8),
            down=weights.pack_stack(stacks.down, int8=config.int8),
            count=sizes.count,
            active=sizes.active,
        )
        shared = None
        if sizes.shared_width:
            share = weights.linear({f"{name}.shared_expert_gate": 1}, hidden, bias=False, int8=config.int8)
            shared = SharedExpert(share, *read_swiglu(config, weights, f"{name}.shared_expert", sizes.shared_width))
        return cls(
            norm=read_norm(config, weights, f"{layer_name}.post_attention_layernorm"),
            router=weights.linear({f"{name}.gate": sizes.count}, hidden, bias=False, int8=config.int8),
            experts=experts,
            shared=shared,
            ranks=weights.ranks,
        )
