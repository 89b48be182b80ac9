"""One layer of the decoder: a mixer, through which tokens see each other, and then an MLP or a mixture of them."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from trifocal_kernels.operands import ForwardContext
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.attention import Attention
from trifocal_models.layers.cache_spec import CacheCapacity, CacheSpec, KeptDrafts, LayerCache
from trifocal_models.layers.config import DecoderConfig
from trifocal_models.layers.deltanet import GatedDeltaNet
from trifocal_models.layers.mlp import GatedMlp
from trifocal_models.layers.moe import MixtureOfExperts
from trifocal_models.layers.projection import Projection
from trifocal_models.loading.weights import Weights

Cache = TypeVar("Cache", bound=LayerCache)


class Mixer(Protocol[Cache]):
    """The part of a layer that remembers earlier tokens. Its figures are for one rank."""

    @property
    def projections(self) -> list[Projection]: ...

    @property
    def flops_per_token(self) -> int: ...

    @property
    def flops_per_key(self) -> int:
        """Return the work for each earlier token that a token sees."""

    def cache_spec(self, kernels: Kernels) -> CacheSpec: ...

    def new_cache(self, kernels: Kernels, capacity: CacheCapacity) -> Cache: ...

    def forward(self, kernels: Kernels, x: Tensor, cache: Cache, context: ForwardContext) -> Tensor:
        """Return `x + mix(norm(x))`."""

    def write_cache(self, kernels: Kernels, x: Tensor, cache: Cache, context: ForwardContext) -> Tensor:
        """Do the first part of `forward`, which is all that later tokens depend on, and return what that makes."""

    def keep_drafts(self, kernels: Kernels, cache: Cache, kept: KeptDrafts) -> None:
        """Bring the cache up to these tokens, if `forward` left drafts out of it."""


class FeedForward(Protocol):
    """The part of a layer that works on each token alone. Its figures are for one rank."""

    @property
    def projections(self) -> list[Projection]:
        """Return the layers that every token meets."""

    @property
    def flops_per_token(self) -> int: ...

    @property
    def expert_bytes(self) -> int:
        """Return the size of the weights that only some tokens meet."""

    @property
    def routed_bytes_per_token(self) -> int:
        """Return how much of that one token meets."""

    def forward(self, kernels: Kernels, x: Tensor, context: ForwardContext) -> Tensor:
        """Return `x + mlp(norm(x))`."""


@dataclass(frozen=True)
class DecoderLayer:
    """A pre-norm layer. Each half applies its own norm and adds its own residual, which the kernels fuse into products.

    On one rank, `forward` runs under `Kernels.fuse`, so it and its parts may only pass their tensors to the kernels.
    """

    mixer: Mixer[Any]
    mlp: FeedForward

    def forward(self, kernels: Kernels, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        """Return the next hidden states. x: [tokens, hidden], which may be overwritten."""
        x = self.mixer.forward(kernels, x, cache, context)
        return self.mlp.forward(kernels, x, context)

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, index: int) -> "DecoderLayer":
        name = f"decoder.layers.{index}"
        mixer = GatedDeltaNet if config.deltanet and index in config.deltanet.layers else Attention
        mlp = MixtureOfExperts if config.experts and index in config.experts.layers else GatedMlp
        return cls(mixer.load(config, weights, name), mlp.load(config, weights, name))
