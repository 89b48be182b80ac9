"""The operands as the NumPy arrays that compiled code takes.

Numba's disk cache finds these named tuples again by their module and name, so they stay at the module's top level.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata, DeltaRule, KvCache, Norm, QkNorm, StateCache, StateMetadata

_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
NO_ORDERS = np.empty((0, 0), np.int32)
NO_SIZES = np.empty((0, 0), np.float32)


class PackedWeight(NamedTuple):
    """The `weight` of a `Linear` on the CPU. `packing.py` makes it. A stack has one expert's strips after another's."""

    panels: np.ndarray  # [2, strips, depth, a panel's row], or from `grouped_packing.py` [2, strips, groups, a group]
    scales_and_biases: np.ndarray  # [strips, 2, STRIP], float32
    depth: int  # the 32-bit words in a row as it enters the product: floats, or pairs of int16 values
    orders: np.ndarray = NO_ORDERS  # [layers, columns], int32: each one's `QuantizedWeight.order`
    column_sizes: np.ndarray = NO_SIZES  # [layers, inputs], float32, by which the inputs are multiplied


class PackedLora(NamedTuple):
    """The `factors` of a `Lora` on the CPU. `lora_packing.py` makes it, and names the columns of its tables."""

    lines: np.ndarray  # [lines, PANEL]: the rows of all panels of all factors
    adapters: np.ndarray  # [adapters, 4], int32
    pieces: np.ndarray  # [pieces, 5], int32
    scales: np.ndarray  # [pieces], float32
    width: int  # the most that any adapter's ranks add up to, in whole panels
    most_pieces: int  # of any adapter


class AdapterBlocks(NamedTuple):
    """The rows that have an adapter, in blocks of one adapter. All are int32."""

    rows: np.ndarray  # [rows with an adapter], ascending in each block
    starts: np.ndarray  # [blocks + 1], in `rows`
    adapters: np.ndarray  # [blocks]


class NormArrays(NamedTuple):
    # [0, 1 or 2, width]: no norm, an RMSNorm's weight, or a LayerNorm's weight and bias. A `QkNorm` has two weights.
    vectors: np.ndarray
    epsilon: float


class CacheArrays(NamedTuple):
    """A KV cache in panels, since both of attention's products use the panel loop."""

    keys: np.ndarray  # [pages, kv_heads, page_size / PANEL, head_dim, PANEL], a token being a column
    values: np.ndarray  # [pages, kv_heads, head_dim / PANEL (rounded up), page_size, PANEL], a token being a row


class MetadataArrays(NamedTuple):
    query_starts: np.ndarray  # [sequences + 1]
    key_counts: np.ndarray  # [sequences]
    page_table: np.ndarray  # [sequences, pages]
    causal: bool


class RuleArrays(NamedTuple):
    convolution: np.ndarray  # [taps, channels]
    decay_rates: np.ndarray  # [value_heads]
    step_biases: np.ndarray  # [value_heads]
    norm_weight: np.ndarray  # [value_dim]
    epsilon: float


class StateArrays(NamedTuple):
    """A recurrent layer's states, whose matrices are cut into tiles of columns."""

    matrices: np.ndarray  # [states, value_heads, value_dim / TILE (rounded up), key_dim, TILE]
    history: np.ndarray  # [states, taps - 1, channels]
    draft_inputs: np.ndarray  # [drafted tokens, input_width]


class StateMetadataArrays(NamedTuple):
    query_starts: np.ndarray  # [sequences + 1]
    sources: np.ndarray  # [sequences]
    destinations: np.ndarray  # [sequences]
    draft_starts: np.ndarray  # [sequences + 1]
    snapshot_mapping: np.ndarray  # [tokens]


NO_BLOCKS = AdapterBlocks(np.empty(0, np.int32), np.zeros(1, np.int32), np.empty(0, np.int32))
NO_NORM = NormArrays(np.empty((0, 0), np.float32), 0.0)
NO_STATES = StateMetadataArrays(*[np.empty(0, np.int32)] * len(StateMetadataArrays._fields))


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a view of a tensor's memory. Numba has no 16-bit floats: bfloat16 goes as uint16, float16 as int16."""
    return tensor.view(_CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


def norm_arrays(norm: Norm | QkNorm | None) -> NormArrays:
    if norm is None:
        return NO_NORM
    if isinstance(norm, QkNorm):
        return NormArrays(norm.weights.numpy(), norm.epsilon)
    if norm.bias is None:
        return NormArrays(norm.weight.numpy()[None], norm.epsilon)
    return NormArrays(np.stack([norm.weight.numpy(), norm.bias.numpy()]), norm.epsilon)


def cache_arrays(cache: KvCache) -> CacheArrays:
    return CacheArrays(as_array(cache.keys), as_array(cache.values))


def metadata_arrays(metadata: AttentionMetadata) -> MetadataArrays:
    return MetadataArrays(
        metadata.query_starts.numpy(), metadata.key_counts.numpy(), metadata.page_table.numpy(), metadata.causal
    )


def rule_arrays(rule: DeltaRule) -> RuleArrays:
    return RuleArrays(
        rule.convolution.numpy(),
        rule.decay_rates.numpy(),
        rule.step_biases.numpy(),
        rule.norm.weight.numpy(),
        rule.norm.epsilon,
    )


def state_arrays(cache: StateCache) -> StateArrays:
    return StateArrays(cache.matrices.numpy(), cache.history.numpy(), cache.draft_inputs.numpy())


def state_metadata_arrays(metadata: StateMetadata) -> StateMetadataArrays:
    return StateMetadataArrays(
        metadata.query_starts.numpy(),
        metadata.sources.numpy(),
        metadata.destinations.numpy(),
        metadata.draft_starts.numpy(),
        metadata.snapshot_mapping.numpy(),
    )
