"""A mixture of experts: a router sends each token through a few of many small MLPs."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from trifocal_kernels.operands import Activation, Experts, ForwardContext, Norm
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.config import DecoderConfig, read_norm
from trifocal_models.layers.mlp import read_swiglu
from trifocal_models.layers.projection import Projection
from trifocal_models.loading.experts import read_experts
from trifocal_models.loading.matrix import weight_bytes
from trifocal_models.loading.weights import Weights
from trifocal_models.ranks import Ranks


class SharedExpert(NamedTuple):
    """The expert that every token takes, by a share that is not the router's."""

    share: Projection  # one output, before its sigmoid
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class MixtureOfExperts:
    """A `FeedForward`. Every rank routes alike and has a part of each expert's width, so all have the same work."""

    norm: Norm
    router: Projection
    experts: Experts
    expert_bytes: int
    shared: SharedExpert | None
    ranks: Ranks

    def forward(self, kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        """Return `x + experts(norm(x))`. x: [tokens, hidden], which may be overwritten."""
        adapters = context.adapters
        normed = kernels.normalize(x, self.norm)
        logits = self.router.forward(kernels, normed, adapters)  # [tokens, experts]
        partial_sum = kernels.mix_experts(normed, logits, self.experts, residual=x if self.ranks.index == 0 else None)
        if self.shared is not None:
            gated = self.shared.gate_up.forward(kernels, normed, adapters)
            kernels.sigmoid_gate(gated, self.shared.share.forward(kernels, normed, adapters))
            partial_sum = self.shared.down.forward(kernels, gated, adapters, residual=partial_sum)
        return self.ranks.all_reduce(partial_sum)

    @property
    def projections(self) -> list[Projection]:
        return [self.router, *(self.shared or ())]

    @property
    def flops_per_token(self) -> int:
        per_expert = self.experts.gate_up.flops_per_row + self.experts.down.flops_per_row
        return sum(projection.flops_per_row for projection in self.projections) + self.experts.active * per_expert

    @property
    def routed_bytes_per_token(self) -> int:
        return self.expert_bytes // self.experts.count * self.experts.active

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, layer_name: str) -> "MixtureOfExperts":
        assert config.experts is not None
        name = f"{layer_name}.mlp"
        sizes = config.experts
        hidden = config.hidden_size
        stacks = read_experts(weights, f"{name}.experts", sizes.count, hidden, sizes.width)
        experts = Experts(
            gate_up=weights.kernels.pack_stack(stacks.gate_up, Activation.GATED_SILU),
            down=weights.kernels.pack_stack(stacks.down),
            count=sizes.count,
            active=sizes.active,
        )
        shared = None
        if sizes.shared_width:
            share = weights.linear({f"{name}.shared_expert_gate": 1}, hidden, bias=False)
            shared = SharedExpert(share, *read_swiglu(config, weights, f"{name}.shared_expert", sizes.shared_width))
        return cls(
            norm=read_norm(config, weights, f"{layer_name}.post_attention_layernorm"),
            router=weights.linear({f"{name}.gate": sizes.count}, hidden, bias=False),
            experts=experts,
            expert_bytes=sum(weight_bytes(stack, weights.kernels.dtype) for stack in stacks),
            shared=shared,
            ranks=weights.ranks,
        )
