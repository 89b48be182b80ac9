"""A vision tower's attention, with both of its products in 16-bit fixed point (see `fixed_point.py`).

A vector's lanes are queries, so a softmax never looks across lanes, and no query depends on another. The keys are taken
in blocks. A block's weights are rounded beside its own highest score, so that many small ones, far from a large one,
still add up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from trifocal_kernels.cpu.fixed_point import LONGEST, round_row
from trifocal_kernels.cpu.functions import LOG2_E, exp2, rough_exp2
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.panel import multiply
from trifocal_kernels.cpu.rotary import rotate
from trifocal_kernels.cpu.simd import (
    FLOATS_IN_CACHE_LINE,
    Pointer,
    as_integers,
    as_shorts,
    at,
    fma,
    keep_alive,
    load,
    load_until,
    maximum,
    prefetch,
    round_to_pairs,
    splat,
    store,
    store_until,
)
from trifocal_kernels.cpu.target import LANES, PANEL
from trifocal_kernels.cpu.team import Team, ceil_div, end_phase, new_counters, next_task, sequence_of
from trifocal_kernels.operands import Rotation
from trifocal_kernels.patch_attention import PatchSequences

TASK_QUERIES = 64  # share one reading of the keys and values
_BLOCK = 128  # keys
_PREFETCH_PATCHES = 6
_HIGHEST_WEIGHT = 2.0**14
_LONGEST_VALUES = 11_500.0  # one dimension of a block. Times the length of a block's weights, it is within int32.


class RoundedKeys(NamedTuple):
    """The keys and values of all sequences, each of which has blocks of its own. A word is a pair of int16 values."""

    sizes: np.ndarray  # [heads, sequences, head_dim]: keys are divided by these, and queries multiplied
    keys: np.ndarray  # [heads, blocks, _BLOCK, words]
    key_units: np.ndarray  # [heads, blocks, _BLOCK]
    values: np.ndarray  # [heads, blocks, head_dim + 1, _BLOCK / 2]. The last row has ones, and so sums the weights.
    value_units: np.ndarray  # [heads, blocks, head_dim + 1]


class _Softmax(NamedTuple):
    """A panel of queries on its way through the blocks."""

    queries: Pointer  # [words, PANEL]
    units: Pointer  # [PANEL]
    highest: Pointer  # [PANEL]: the highest score so far
    sums: Pointer  # [head_dim + 1, PANEL]: the weighted values so far, and then the weights


class FixedPointPatchAttention:
    """A `PatchAttention`. A tower's block has its keys and values rounded when its first query comes."""

    def __init__(self, divisions: Sequence[PatchSequences], heads: int, head_dim: int, threads: int) -> None:
        self._head_dim = head_dim
        self._threads = threads
        self._block_starts = {division: _starts_of_parts(division.lengths, _BLOCK) for division in divisions}
        blocks = max(starts[-1] for starts in self._block_starts.values())
        sequences = max(len(division.lengths) for division in divisions)
        self._rounded = RoundedKeys(
            sizes=torch.empty(heads, sequences, head_dim).numpy(),
            keys=torch.empty(heads, blocks, _BLOCK, (head_dim + 1) // 2).numpy(),
            key_units=torch.empty(heads, blocks, _BLOCK).numpy(),
            values=torch.empty(heads, blocks, head_dim + 1, _BLOCK // 2).numpy(),
            value_units=torch.empty(heads, blocks, head_dim + 1).numpy(),
        )
        self._is_rounded = False

    def store(self, qkv: Tensor, rotation: Rotation | None, sequences: PatchSequences, rows: slice) -> None:
        if rotation is not None:
            rotate(qkv.numpy(), rotation.cos_sin.numpy(), 2 * len(self._rounded.keys), self._head_dim)
        self._is_rounded = False

    def attend(self, qkv: Tensor, sequences: PatchSequences, rows: slice) -> Tensor:
        source = qkv.numpy()
        block_starts = self._block_starts[sequences]
        if not self._is_rounded:
            round_keys(self._rounded, source, sequences.starts, block_starts)
            self._is_rounded = True
        queries = source[rows]
        query_starts = sequences.query_starts(rows)
        task_starts = _starts_of_parts(np.diff(query_starts), TASK_QUERIES) * len(self._rounded.keys)
        out = np.empty((len(queries), source.shape[1] // 3), np.float32)
        attend(out, queries, self._rounded, sequences.lengths, block_starts, query_starts, task_starts, self._threads)
        return torch.from_numpy(out)


def _starts_of_parts(lengths: np.ndarray, part: int) -> np.ndarray:  # [sequences + 1]
    """Cut each sequence into parts, and return the number of each one's first."""
    return np.concatenate([[0], np.cumsum(-(-lengths // part))])


# Rounding the keys and values.


@routine
def _prefetch_ahead(head: Pointer, stride: int, head_dim: int) -> None:
    """Prefetch the same head of a later patch. Patches lie too far apart for the processor to do so itself."""
    for i in range(0, head_dim + FLOATS_IN_CACHE_LINE, FLOATS_IN_CACHE_LINE):
        prefetch(at(head, _PREFETCH_PATCHES * stride + i))


@routine
def _measure_dimensions(sizes: Pointer, keys: Pointer, stride: int, count: int, head_dim: int) -> None:
    """Find each dimension's length over all keys. Divided by it, a large one does not make the others coarse."""
    for i in range(head_dim):
        sizes[i] = 1e-30
    for key in range(count):
        _prefetch_ahead(at(keys, key * stride), stride, head_dim)
        for i in range(0, head_dim, LANES):
            value = load_until(at(keys, key * stride), i, head_dim, 0.0)
            store_until(sizes, i, head_dim, fma(value, value, load_until(sizes, i, head_dim, 0.0)))
    for i in range(head_dim):
        sizes[i] = np.sqrt(sizes[i])


@routine
def _round_block_of_keys(
    rounded: RoundedKeys, slot: int, keys: Pointer, stride: int, count: int, sizes: Pointer, room: Pointer
) -> None:
    head_dim = rounded.sizes.shape[2]
    words = rounded.keys.shape[3]
    units = at(rounded.key_units, slot * _BLOCK)
    for key in range(count):
        source = at(keys, key * stride)
        _prefetch_ahead(source, stride, head_dim)
        for i in range(0, head_dim, LANES):
            store(room, i, load_until(source, i, head_dim, 0.0) / load_until(sizes, i, head_dim, 1.0))
        out = at(rounded.keys, (slot * _BLOCK + key) * words)
        out[words - 1] = 0
        units[key] = round_row(as_shorts(out), room, head_dim, LONGEST)


@routine
def _round_block_of_values(
    rounded: RoundedKeys, slot: int, values: Pointer, stride: int, count: int, room: Pointer
) -> None:
    head_dim = rounded.sizes.shape[2]
    for key in range(count):
        _prefetch_ahead(at(values, key * stride), stride, head_dim)
        for i in range(head_dim):
            room[i * (_BLOCK + LANES) + key] = values[key * stride + i]
    units = at(rounded.value_units, slot * (head_dim + 1))
    for i in range(head_dim + 1):
        out = as_shorts(at(rounded.values, (slot * (head_dim + 1) + i) * _BLOCK // 2))
        out[(count - 1) | 1] = 0  # the partner of an odd key
        if i < head_dim:
            units[i] = round_row(out, at(room, i * (_BLOCK + LANES)), count, _LONGEST_VALUES)
        else:
            units[i] = 1
            for key in range(count):
                out[key] = 1


@routine
def _round_head(
    rounded: RoundedKeys, qkv: np.ndarray, starts: np.ndarray, block_starts: np.ndarray, sequence: int, head: int
) -> None:
    heads, most_sequences, head_dim = rounded.sizes.shape
    stride = qkv.shape[1]
    length = starts[sequence + 1] - starts[sequence]
    keys = at(qkv, starts[sequence] * stride + (heads + head) * head_dim)
    values = at(keys, heads * head_dim)
    sizes = at(rounded.sizes, (head * most_sequences + sequence) * head_dim)
    room = np.empty(head_dim * (_BLOCK + LANES), np.float32)
    _measure_dimensions(sizes, keys, stride, length, head_dim)
    for first in range(0, length, _BLOCK):
        slot = head * rounded.keys.shape[1] + block_starts[sequence] + first // _BLOCK
        count = min(_BLOCK, length - first)
        _round_block_of_keys(rounded, slot, at(keys, first * stride), stride, count, sizes, at(room, 0))
        _round_block_of_values(rounded, slot, at(values, first * stride), stride, count, at(room, 0))
    keep_alive(room)


@kernel
def round_keys(rounded: RoundedKeys, qkv: np.ndarray, starts: np.ndarray, block_starts: np.ndarray) -> None:
    heads = len(rounded.keys)
    for task in prange((len(starts) - 1) * heads):
        sequence, head = divmod(np.int64(task), heads)
        _round_head(rounded, qkv, starts, block_starts, sequence, head)


# Attending.


@routine
def _softmax_in(room: np.ndarray, panel: int, head_dim: int) -> _Softmax:
    """room: [panels, 2 * head_dim + 3, PANEL]."""
    start = at(room, panel * room.shape[1] * PANEL)
    return _Softmax(at(start, (head_dim + 3) * PANEL), start, at(start, PANEL), at(start, 2 * PANEL))


@routine
def _begin(
    softmax: _Softmax, queries: Pointer, stride: int, count: int, sizes: Pointer, head_dim: int, room: Pointer
) -> None:
    """Round `count` queries into the panel. Its other lanes repeat the last."""
    scale = np.float32(LOG2_E / np.sqrt(head_dim))
    words = (head_dim + 1) // 2
    pairs = at(room, head_dim + LANES)
    pairs[words - 1] = 0
    for lane in range(PANEL):
        query = at(queries, min(lane, count - 1) * stride)
        _prefetch_ahead(query, stride, head_dim)
        for i in range(0, head_dim, LANES):
            store(room, i, load_until(query, i, head_dim, 0.0) * load_until(sizes, i, head_dim, 0.0))
        softmax.units[lane] = round_row(as_shorts(pairs), room, head_dim, LONGEST) * scale
        softmax.highest[lane] = -np.inf
        for word in range(words):
            as_integers(softmax.queries)[word * PANEL + lane] = as_integers(pairs)[word]
    for i in range((head_dim + 1) * PANEL):
        softmax.sums[i] = 0


@routine
def _weigh(weights: Pointer, highest: Pointer, scores: Pointer, units: Pointer, key_units: Pointer, count: int) -> None:
    """Turn [count, PANEL] products into pairs of int16 weights, and note the highest score of each query."""
    for lane in range(0, PANEL, 2 * LANES):  # two vectors at a time, as one maximum would wait for the last
        left_unit = load(units, lane)
        right_unit = load(units, lane + LANES)
        left_highest = splat(-np.inf)
        right_highest = splat(-np.inf)
        for key in range(count):
            row = at(scores, key * PANEL + lane)
            left = load(row, 0) * key_units[key] * left_unit
            right = load(row, LANES) * key_units[key] * right_unit
            store(row, 0, left)
            store(row, LANES, right)
            left_highest = maximum(left_highest, left)
            right_highest = maximum(right_highest, right)
        store(highest, lane, left_highest)
        store(highest, lane + LANES, right_highest)

    for pair in range((count + 1) // 2):
        for lane in range(0, PANEL, LANES):
            row = at(scores, 2 * pair * PANEL + lane)
            even = rough_exp2(load(row, 0) - load(highest, lane))
            odd = rough_exp2(load(row, PANEL) - load(highest, lane))
            store(weights, pair * PANEL + lane, round_to_pairs(even, odd, _HIGHEST_WEIGHT))


@routine
def _add_block(softmax: _Softmax, rounded: RoundedKeys, slot: int, count: int, room: Pointer) -> None:
    """Attend to the first `count` keys of a block, and add the result to that of the blocks before."""
    words = rounded.keys.shape[3]
    rows = rounded.values.shape[2]
    highest = room  # [PANEL]
    weights = at(highest, PANEL)  # [_BLOCK / 2, PANEL]
    products = at(weights, _BLOCK // 2 * PANEL)  # [_BLOCK, PANEL], and then [rows, PANEL]

    _multiply(products, at(rounded.keys, slot * _BLOCK * words), count, words, softmax.queries, words)
    _weigh(weights, highest, products, softmax.units, at(rounded.key_units, slot * _BLOCK), count)
    values = at(rounded.values, slot * rows * _BLOCK // 2)
    _multiply(products, values, rows, np.int64(_BLOCK // 2), weights, (count + 1) // 2)

    value_units = at(rounded.value_units, slot * rows)
    for lane in range(0, PANEL, LANES):
        new_highest = maximum(load(softmax.highest, lane), load(highest, lane))
        earlier_share = exp2(load(softmax.highest, lane) - new_highest)
        own_share = exp2(load(highest, lane) - new_highest)
        store(softmax.highest, lane, new_highest)
        for row in range(rows):
            i = row * PANEL + lane
            own = load(products, i) * value_units[row]
            store(softmax.sums, i, fma(own, own_share, load(softmax.sums, i) * earlier_share))


@routine
def _multiply(out: Pointer, x: Pointer, rows: int, x_stride: int, panel: Pointer, depth: int) -> None:
    pairs = as_integers(panel)
    multiply(rows, out, np.int64(PANEL), x, x_stride, pairs, depth, np.bool_(False), pairs)


@routine
def _finish(out: Pointer, stride: int, softmax: _Softmax, count: int, head_dim: int) -> None:
    for lane in range(count):
        share = np.float32(1) / softmax.sums[head_dim * PANEL + lane]
        for i in range(head_dim):
            out[lane * stride + i] = softmax.sums[i * PANEL + lane] * share


@routine
def _team_attend(
    team: Team,
    out: np.ndarray,
    qkv: np.ndarray,
    rounded: RoundedKeys,
    lengths: np.ndarray,
    block_starts: np.ndarray,
    query_starts: np.ndarray,
    task_starts: np.ndarray,
) -> None:
    """A task is up to TASK_QUERIES queries of one sequence, for one head."""
    _, most_sequences, head_dim = rounded.sizes.shape
    softmaxes = np.empty((TASK_QUERIES // PANEL, 2 * head_dim + 3, PANEL), np.float32)
    room = np.zeros((2 * _BLOCK + head_dim) * PANEL, np.float32)
    tasks = task_starts[-1]
    done = 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        sequence = sequence_of(task, task_starts)
        start = query_starts[sequence]
        stop = query_starts[sequence + 1]
        head, part = divmod(task - task_starts[sequence], ceil_div(stop - start, TASK_QUERIES))
        start += part * TASK_QUERIES
        panels = ceil_div(min(TASK_QUERIES, stop - start), PANEL)
        sizes = at(rounded.sizes, (head * most_sequences + sequence) * head_dim)

        for panel in range(panels):
            row = start + panel * PANEL
            queries = at(qkv, row * qkv.shape[1] + head * head_dim)
            softmax = _softmax_in(softmaxes, panel, head_dim)
            _begin(softmax, queries, qkv.shape[1], min(PANEL, stop - row), sizes, head_dim, at(room, 0))
        for first in range(0, lengths[sequence], _BLOCK):
            slot = head * rounded.keys.shape[1] + block_starts[sequence] + first // _BLOCK
            count = min(_BLOCK, lengths[sequence] - first)
            for panel in range(panels):
                _add_block(_softmax_in(softmaxes, panel, head_dim), rounded, slot, count, at(room, 0))
        for panel in range(panels):
            row = start + panel * PANEL
            results = at(out, row * out.shape[1] + head * head_dim)
            _finish(results, out.shape[1], _softmax_in(softmaxes, panel, head_dim), min(PANEL, stop - row), head_dim)
        done += 1
    keep_alive(softmaxes)
    keep_alive(room)
    end_phase(team, done, tasks)


@kernel
def attend(
    out: np.ndarray,  # [queries, heads * head_dim]
    qkv: np.ndarray,  # [queries, 3 * heads * head_dim]
    rounded: RoundedKeys,
    lengths: np.ndarray,  # [sequences]
    block_starts: np.ndarray,  # [sequences + 1], as are the next two
    query_starts: np.ndarray,
    task_starts: np.ndarray,
    threads: int,
) -> None:
    counters = new_counters(1, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        _team_attend(team, out, qkv, rounded, lengths, block_starts, query_starts, task_starts)
