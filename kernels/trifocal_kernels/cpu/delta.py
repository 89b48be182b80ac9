"""A gated DeltaNet between its projections. `delta_rule.py` defines it, and `StateArrays` gives the layout of a state.

The recurrence goes token by token with one arithmetic, so no cut of a sequence changes a bit. It is fast because a
state's columns do not depend on one another: a tile of them stays in the first-level cache for a block of tokens.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numba import int64, prange

from trifocal_kernels.cpu.arrays import RuleArrays, StateArrays, StateMetadataArrays
from trifocal_kernels.cpu.functions import times_sigmoid
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.simd import (
    FLOATS_IN_CACHE_LINE,
    Pointer,
    Vector,
    at,
    copy_floats,
    fma,
    keep_alive,
    lane_sum,
    load,
    load_until,
    prefetch,
    splat,
    store,
    store_until,
)
from trifocal_kernels.cpu.target import LANES
from trifocal_kernels.cpu.team import Team, ceil_div, end_phase, new_counters, next_task
from trifocal_kernels.delta_rule import L2_EPSILON
from trifocal_kernels.operands import NO_STATE

PHASES = 1
TILE = 4 * LANES  # columns. Reading them at a key and a query is eight chains, which keep the multipliers busy.
_BLOCK = 64  # tokens
_PREFETCH_TOKENS = 2  # ahead. A head's inputs are short runs far apart, which the processor does not foresee.
_LEAST_DECAY = 1e-30  # less is taken as zero, since subnormal numbers are slow

_TileRow: TypeAlias = tuple[Vector, Vector, Vector, Vector]


class _Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    padded_key_dim: int  # to whole vectors
    padded_value_dim: int  # to whole tiles
    taps: int
    channels: int
    input_width: int


class _Sequence(NamedTuple):
    start: int
    first_draft: int
    stop: int
    source: int
    destination: int
    x: Pointer  # the inputs of all sequences
    history: Pointer  # the inputs before `start`
    history_stride: int


class _Scratch(NamedTuple):
    """What one thread holds of a block of tokens, for one key head and one of its value heads."""

    queries: Pointer  # [_BLOCK, padded_key_dim]
    keys: Pointer  # likewise
    overlaps: Pointer  # [_BLOCK]: each query times its key
    values: Pointer  # [_BLOCK, padded_value_dim], which the outputs replace
    decays: Pointer  # [_BLOCK]
    strengths: Pointer  # [_BLOCK]
    matrices: Pointer  # of all the key head's value heads, while they belong in no state
    zeros: Pointer  # [channels]


@routine
def _load_row(tile: Pointer, row: int) -> _TileRow:
    start = at(tile, row * TILE)
    return load(start, 0), load(start, LANES), load(start, 2 * LANES), load(start, 3 * LANES)


@routine
def _store_row(tile: Pointer, row: int, values: _TileRow) -> None:
    start = at(tile, row * TILE)
    store(start, 0, values[0])
    store(start, LANES, values[1])
    store(start, 2 * LANES, values[2])
    store(start, 3 * LANES, values[3])


@routine
def _times(a: _TileRow, b: float) -> _TileRow:
    return a[0] * b, a[1] * b, a[2] * b, a[3] * b


@routine
def _times_plus(a: _TileRow, b: float, c: _TileRow) -> _TileRow:
    return fma(a[0], b, c[0]), fma(a[1], b, c[1]), fma(a[2], b, c[2]), fma(a[3], b, c[3])


@routine
def _advance_tile(new: Pointer, old: Pointer, sizes: _Sizes, scratch: _Scratch, index: int, column: int) -> None:
    """Take a tile past one token of the block, and put its output in the place of its value. `new` may be `old`."""
    query = at(scratch.queries, index * sizes.padded_key_dim)
    key = at(scratch.keys, index * sizes.padded_key_dim)
    value = at(scratch.values, index * sizes.padded_value_dim + column)
    decay = scratch.decays[index]

    zero = splat(0.0)
    at_key = (zero, zero, zero, zero)
    at_query = (zero, zero, zero, zero)
    for i in range(sizes.key_dim):
        row = _load_row(old, i)
        at_key = _times_plus(row, key[i], at_key)
        at_query = _times_plus(row, query[i], at_query)
    correction = _times(_times_plus(at_key, -decay, _load_row(value, 0)), scratch.strengths[index])
    # What the new state has at the query follows from what the old one has.
    _store_row(value, 0, _times_plus(at_query, decay, _times(correction, scratch.overlaps[index])))
    for i in range(sizes.key_dim):
        _store_row(new, i, _times_plus(_load_row(old, i), decay, _times(correction, key[i])))


@routine
def _inputs_of(token: int, sequence: _Sequence, sizes: _Sizes) -> Pointer:
    """Return the convolution's inputs at a token, which may be one of the few before the sequence's start."""
    if token >= sequence.start:
        return at(sequence.x, token * sizes.input_width)
    return at(sequence.history, (token - sequence.start + sizes.taps - 1) * sequence.history_stride)


@routine
def _prefetch_run(start: Pointer, count: int) -> None:
    for i in range(0, count + FLOATS_IN_CACHE_LINE - 1, FLOATS_IN_CACHE_LINE):
        prefetch(at(start, i))


@routine
def _convolve(
    out: Pointer, padded: int, weights: Pointer, first: int, count: int, token: int, sequence: _Sequence, sizes: _Sizes
) -> None:
    """Convolve and activate `count` of a token's channels, from `first` on. Zeros follow them up to `padded`."""
    _prefetch_run(at(sequence.x, (token + _PREFETCH_TOKENS) * sizes.input_width + first), count)
    whole = count // LANES * LANES
    for i in range(0, padded, LANES):
        store(out, i, splat(0.0))
    for tap in range(sizes.taps):
        inputs = at(_inputs_of(token + 1 - sizes.taps + tap, sequence, sizes), first)
        tap_weights = at(weights, tap * sizes.channels + first)
        for i in range(0, whole, LANES):
            store(out, i, fma(load(inputs, i), load(tap_weights, i), load(out, i)))
        if whole < count:
            weight = load_until(tap_weights, whole, count, 0.0)
            store(out, whole, fma(load_until(inputs, whole, count, 0.0), weight, load(out, whole)))
    for i in range(0, padded, LANES):
        total = load(out, i)
        store(out, i, times_sigmoid(total, total))


@routine
def _dot(a: Pointer, b: Pointer, padded: int) -> float:
    total = splat(0.0)
    for i in range(0, padded, LANES):
        total = fma(load(a, i), load(b, i), total)
    return lane_sum(total)


@routine
def _set_length(vector: Pointer, padded: int, length: float) -> None:
    scale = length / np.sqrt(_dot(vector, vector, padded) + L2_EPSILON)
    for i in range(0, padded, LANES):
        store(vector, i, load(vector, i) * scale)


@routine
def _prepare_keys(
    scratch: _Scratch, first: int, count: int, key_head: int, rule: RuleArrays, sequence: _Sequence, sizes: _Sizes
) -> None:
    """Fill in the queries, the keys and their overlaps, for `count` tokens from `first` on."""
    weights = at(rule.convolution, 0)
    dim = sizes.key_dim
    padded = sizes.padded_key_dim
    for index in range(count):
        query = at(scratch.queries, index * padded)
        key = at(scratch.keys, index * padded)
        _convolve(query, padded, weights, key_head * dim, dim, first + index, sequence, sizes)
        _convolve(key, padded, weights, (sizes.key_heads + key_head) * dim, dim, first + index, sequence, sizes)
        _set_length(query, padded, 1 / math.sqrt(dim))
        _set_length(key, padded, 1.0)
        scratch.overlaps[index] = _dot(query, key, padded)


@routine
def _prepare_values(
    scratch: _Scratch, first: int, count: int, head: int, rule: RuleArrays, sequence: _Sequence, sizes: _Sizes
) -> None:
    """Fill in the values, the decays and the strengths, for `count` tokens from `first` on."""
    weights = at(rule.convolution, 0)
    channel = 2 * sizes.key_heads * sizes.key_dim + head * sizes.value_dim
    padded = sizes.padded_value_dim
    for index in range(count):
        value = at(scratch.values, index * padded)
        _convolve(value, padded, weights, channel, sizes.value_dim, first + index, sequence, sizes)
        strength = at(sequence.x, (first + index + 1) * sizes.input_width - 2 * sizes.value_heads + head)
        step = at(strength, sizes.value_heads)
        prefetch(at(strength, _PREFETCH_TOKENS * sizes.input_width))
        prefetch(at(step, _PREFETCH_TOKENS * sizes.input_width))
        scratch.strengths[index] = 1 / (1 + math.exp(-strength[0]))
        biased = step[0] + rule.step_biases[head]
        softplus = max(biased, 0.0) + math.log1p(math.exp(-abs(biased)))
        decay = math.exp(-rule.decay_rates[head] * softplus)
        scratch.decays[index] = 0.0 if decay < _LEAST_DECAY else decay


@routine
def _advance_head(
    scratch: _Scratch,
    first: int,
    count: int,
    head: int,
    matrices: Pointer,  # of all states
    snapshot_mapping: Pointer,
    sequence: _Sequence,
    sizes: _Sizes,
) -> None:
    """Take a value head's matrix past a block of tokens. It lies in the destination until the first draft."""
    tile_size = sizes.key_dim * TILE
    head_size = sizes.key_dim * sizes.padded_value_dim
    state_size = sizes.value_heads * head_size
    member = head % (sizes.value_heads // sizes.key_heads)
    stored_until = sequence.start if sequence.destination == NO_STATE else sequence.first_draft
    for column in range(0, sizes.padded_value_dim, TILE):
        in_state_zero = at(matrices, head * head_size + column * sizes.key_dim)
        stored = at(in_state_zero, sequence.destination * state_size)
        spare = at(scratch.matrices, member * head_size + column * sizes.key_dim)
        if first > sequence.start:
            old = stored if first <= stored_until else spare
        elif sequence.source != NO_STATE:
            old = at(in_state_zero, sequence.source * state_size)
        else:
            old = spare
            for i in range(0, tile_size, LANES):
                store(spare, i, splat(0.0))
        for token in range(first, first + count):
            new = stored if token < stored_until else spare
            _advance_tile(new, old, sizes, scratch, token - first, column)
            if snapshot_mapping[token] != NO_STATE:
                copy_floats(at(in_state_zero, snapshot_mapping[token] * state_size), new, tile_size)
            old = new


@routine
def _norm_and_gate(
    out: Pointer, scratch: _Scratch, first: int, count: int, head: int, rule: RuleArrays, x: Pointer, sizes: _Sizes
) -> None:
    dim = sizes.value_dim
    width = sizes.value_heads * dim
    for index in range(count):
        output = at(scratch.values, index * sizes.padded_value_dim)
        gate = at(x, (first + index) * sizes.input_width + sizes.channels + head * dim)
        result = at(out, (first + index) * width + head * dim)
        _prefetch_run(at(gate, _PREFETCH_TOKENS * sizes.input_width), dim)
        normalize_row(output, output, dim, at(rule.norm_weight, 0), False, rule.epsilon)
        for i in range(0, dim, LANES):
            opening = load_until(gate, i, dim, 0.0)
            store_until(result, i, dim, load(output, i) * times_sigmoid(opening, opening))


@routine
def _store_history(
    histories: Pointer, state: int, token: int, key_head: int, sequence: _Sequence, sizes: _Sizes
) -> None:
    """Store a key head's channels of the inputs up to a token. The oldest go first, so `state` may be the source."""
    value_width = sizes.value_heads // sizes.key_heads * sizes.value_dim
    queries = key_head * sizes.key_dim
    keys = queries + sizes.key_heads * sizes.key_dim
    values = 2 * sizes.key_heads * sizes.key_dim + key_head * value_width
    kept = sizes.taps - 1
    for row in range(kept):
        stored = at(histories, (state * kept + row) * sizes.channels)
        inputs = _inputs_of(token + 1 - kept + row, sequence, sizes)
        copy_floats(at(stored, queries), at(inputs, queries), sizes.key_dim)
        copy_floats(at(stored, keys), at(inputs, keys), sizes.key_dim)
        copy_floats(at(stored, values), at(inputs, values), value_width)


@routine
def _sizes(rule: RuleArrays, cache: StateArrays) -> _Sizes:
    _, value_heads, tiles, key_dim, _ = cache.matrices.shape
    taps, channels = rule.convolution.shape
    value_dim = len(rule.norm_weight)
    return _Sizes(
        key_heads=(channels - value_heads * value_dim) // (2 * key_dim),
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        padded_key_dim=ceil_div(key_dim, LANES) * LANES,
        padded_value_dim=tiles * TILE,
        taps=taps,
        channels=channels,
        input_width=cache.draft_inputs.shape[1],
    )


@routine
def _new_scratch(sizes: _Sizes) -> tuple[np.ndarray, _Scratch]:
    """Return a thread's scratch, after the array that holds it."""
    keys_size = _BLOCK * sizes.padded_key_dim
    values_size = _BLOCK * sizes.padded_value_dim
    matrices_size = sizes.value_heads // sizes.key_heads * sizes.key_dim * sizes.padded_value_dim
    memory = np.empty(2 * keys_size + values_size + 3 * _BLOCK + matrices_size + sizes.channels, np.float32)
    queries = at(memory, 0)
    keys = at(queries, keys_size)
    overlaps = at(keys, keys_size)
    values = at(overlaps, _BLOCK)
    decays = at(values, values_size)
    strengths = at(decays, _BLOCK)
    matrices = at(strengths, _BLOCK)
    zeros = at(matrices, matrices_size)
    for i in range(sizes.channels):
        zeros[i] = 0
    return memory, _Scratch(queries, keys, overlaps, values, decays, strengths, matrices, zeros)


@routine
def _sequence(
    index: int, metadata: StateMetadataArrays, x: Pointer, histories: Pointer, zeros: Pointer, sizes: _Sizes
) -> _Sequence:
    stop = int64(metadata.query_starts[index + 1])
    source = int64(metadata.sources[index])
    return _Sequence(
        start=int64(metadata.query_starts[index]),
        first_draft=stop - (metadata.draft_starts[index + 1] - metadata.draft_starts[index]),
        stop=stop,
        source=source,
        destination=int64(metadata.destinations[index]),
        x=x,
        history=zeros if source == NO_STATE else at(histories, source * (sizes.taps - 1) * sizes.channels),
        history_stride=0 if source == NO_STATE else sizes.channels,
    )


@routine
def team_gated_delta(
    team: Team, out: np.ndarray, x: np.ndarray, rule: RuleArrays, cache: StateArrays, metadata: StateMetadataArrays
) -> Team:
    """Compute `Kernels.gated_delta` into `out`. A task is one key head of one sequence, with its value heads."""
    sizes = _sizes(rule, cache)
    group = sizes.value_heads // sizes.key_heads
    memory, scratch = _new_scratch(sizes)
    histories = at(cache.history, 0)
    snapshot_mapping = at(metadata.snapshot_mapping, 0)
    tasks = len(metadata.sources) * sizes.key_heads
    done = 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        index, key_head = divmod(task, sizes.key_heads)
        sequence = _sequence(index, metadata, at(x, 0), histories, scratch.zeros, sizes)
        for first in range(sequence.start, sequence.stop, _BLOCK):
            count = min(_BLOCK, sequence.stop - first)
            _prepare_keys(scratch, first, count, key_head, rule, sequence, sizes)
            for head in range(key_head * group, (key_head + 1) * group):
                _prepare_values(scratch, first, count, head, rule, sequence, sizes)
                _advance_head(scratch, first, count, head, at(cache.matrices, 0), snapshot_mapping, sequence, sizes)
                _norm_and_gate(at(out, 0), scratch, first, count, head, rule, sequence.x, sizes)

        # The destination's history is stored last, since it may take the place of the source's.
        for token in range(sequence.start, sequence.stop):
            if snapshot_mapping[token] != NO_STATE:
                _store_history(histories, int64(snapshot_mapping[token]), token, key_head, sequence, sizes)
        if sequence.destination != NO_STATE and sequence.start < sequence.stop:
            _store_history(histories, sequence.destination, sequence.first_draft - 1, key_head, sequence, sizes)
        if key_head == 0:
            width = sizes.input_width
            saved = at(cache.draft_inputs, metadata.draft_starts[index] * width)
            copy_floats(saved, at(x, sequence.first_draft * width), (sequence.stop - sequence.first_draft) * width)
        done += 1
    keep_alive(memory)
    return end_phase(team, done, tasks)


@kernel
def gated_delta(
    out: np.ndarray, x: np.ndarray, rule: RuleArrays, cache: StateArrays, metadata: StateMetadataArrays, threads: int
) -> None:
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_gated_delta(team, out, x, rule, cache, metadata)
