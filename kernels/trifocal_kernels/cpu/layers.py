"""A decoder's layers in one call. Their weights push all else out of the caches, so a return to Python is slow."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu import attention, linear, rotary
from trifocal_kernels.cpu.attention import share_attention
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.linear import new_room, share_linear
from trifocal_kernels.cpu.rotary import share_rotation
from trifocal_kernels.cpu.simd import at, moved
from trifocal_kernels.cpu.team import Team, new_counters
from trifocal_kernels.operands import Activation

Arrays = tuple[np.ndarray, ...]

_PLAIN, _GATED = int(Activation.NONE), int(Activation.GATED_SILU)
_PHASES = 4 * linear.PHASES + rotary.PHASES + attention.PHASES


@routine
def _share_layer(
    team: Team, x: np.ndarray, first: Arrays, table: np.ndarray, epsilon: float, places: Arrays, between: Arrays
) -> Team:
    # Numba would compile a callee anew for each literal argument.
    plain, gated, yes, no = np.int64(_PLAIN), np.int64(_GATED), np.bool_(True), np.bool_(False)
    qkv, mixed, inner, room, no_norm = between
    cos_sin, slots, query_starts, key_counts, page_table = places
    attention_norm, head_norm, mlp_norm = (
        moved(first[0], table[0]),
        moved(first[1], table[1]),
        moved(first[2], table[2]),
    )
    keys, values = moved(first[3], table[3]), moved(first[4], table[4])
    to_qkv = moved(first[5], table[5]), moved(first[6], table[6])
    output = moved(first[7], table[7]), moved(first[8], table[8])
    gate_up = moved(first[9], table[9]), moved(first[10], table[10])
    down = moved(first[11], table[11]), moved(first[12], table[12])

    team = share_linear(team, qkv, x, to_qkv, plain, no, attention_norm, epsilon, room)
    team = share_rotation(team, qkv, head_norm, epsilon, cos_sin, keys, values, slots)
    team = share_attention(team, mixed, qkv, keys, values, query_starts, key_counts, page_table, yes)
    team = share_linear(team, x, mixed, output, plain, yes, no_norm, epsilon, room)
    team = share_linear(team, inner, x, gate_up, gated, no, mlp_norm, epsilon, room)
    return share_linear(team, x, inner, down, plain, yes, no_norm, epsilon, room)


@routine
def _share_layers(
    team: Team, x: np.ndarray, first: Arrays, tables: np.ndarray, epsilon: float, places: Arrays, between: Arrays
) -> None:
    for layer in range(len(tables)):
        team = _share_layer(team, x, first, tables[layer], epsilon, places, between)


@kernel
def run_layers(
    x: np.ndarray,
    first: Arrays,
    tables: np.ndarray,
    sizes: tuple[int, int, int],
    epsilon: float,
    places: Arrays,
    threads: int,
) -> None:
    """`first` has one layer's arrays, for their shapes, and each of `tables` the addresses of a layer's own.

    sizes: of the outputs of qkv, attention and gate_up.
    """
    rows, hidden = x.shape
    qkv, mixed = np.empty((rows, sizes[0]), np.float32), np.empty((rows, sizes[1]), np.float32)
    inner, no_norm = np.empty((rows, sizes[2]), np.float32), np.empty((0, 0), np.float32)
    room = new_room(rows, max(hidden, sizes[1], sizes[2]))
    counters = new_counters(len(tables) * _PHASES, threads)
    for thread in prange(threads):
        team = at(counters, 0), np.int64(thread), threads
        _share_layers(team, x, first, tables, epsilon, places, (qkv, mixed, inner, room, no_norm))
