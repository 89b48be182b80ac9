"""What a layer keeps of earlier tokens: pages that grow with a row, or a state of fixed size."""

from typing import NamedTuple, TypeAlias

from torch import Tensor

from trifocal_kernels.operands import KvCache, StateCache, StateMetadata

LayerCache: TypeAlias = KvCache | StateCache


class CacheSpec(NamedTuple):
    """A layer's declaration of its cache, in bytes on one rank."""

    per_token: int = 0
    per_state: int = 0
    per_drafted_token: int = 0  # of one step, which a state must be able to take in later


class CacheCapacity(NamedTuple):
    """How much every layer's cache holds. Each layer reads the figures for its own kind."""

    pages: int
    page_size: int
    states: int = 0
    drafted_tokens: int = 0


class KeptDrafts(NamedTuple):
    """The drafted tokens of the last forward pass that their rows have kept. Each such row is a sequence."""

    indexes: Tensor  # [tokens], among all the drafted tokens of that pass
    states: StateMetadata
