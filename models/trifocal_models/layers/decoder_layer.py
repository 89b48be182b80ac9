"""One layer of the decoder: a mixer, through which tokens see each other, and then an MLP."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from trifocal_kernels.operands import ForwardContext, KvCache
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.mlp import GatedMlp


class Mixer(Protocol):
    """The part of a layer that remembers earlier tokens, such as `Attention`. Its figures are for one rank."""

    @property
    def weight_count(self) -> int: ...

    @property
    def flops_per_key(self) -> int:
        """Return the work for each earlier token that a token sees."""

    @property
    def cache_values_per_token(self) -> int: ...

    def new_cache(self, kernels: Kernels, pages: int, page_size: int) -> KvCache: ...

    def forward(self, kernels: Kernels, x: Tensor, cache: KvCache, context: ForwardContext) -> Tensor:
        """Return `x + mix(norm(x))`."""


@dataclass(frozen=True)
class DecoderLayer:
    """A pre-norm layer. Each half applies its own norm and adds its own residual, which the kernels fuse into products.

    On one rank, `forward` runs under `Kernels.fuse`, so it and its parts may only pass their tensors to the kernels.
    """

    mixer: Mixer
    mlp: GatedMlp

    @property
    def weight_count(self) -> int:
        return self.mixer.weight_count + self.mlp.weight_count

    def forward(self, kernels: Kernels, x: Tensor, cache: KvCache, context: ForwardContext) -> Tensor:
        """Return the next hidden states. x: [tokens, hidden], which may be overwritten."""
        x = self.mixer.forward(kernels, x, cache, context)
        return self.mlp.forward(kernels, x)
