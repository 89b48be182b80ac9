"""Linear layers on packed weights, with the norm before and the bias, activation and residual after."""

import numpy as np
import torch
from numba import int8, prange
from torch import Tensor

from trifocal_kernels.cpu.fixed_point import LONGEST, longest_beside_int8, round_row
from trifocal_kernels.cpu.functions import activate, times_sigmoid
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.panel import multiply_two, stored_column
from trifocal_kernels.cpu.simd import (
    PAIRS,
    Pointer,
    as_shorts,
    at,
    fma,
    holds,
    keep,
    load,
    load_until,
    prefetch,
    store_until,
)
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.team import Team, ceil_div, end_phase, new_counters, next_task
from trifocal_kernels.operands import Activation

STRIP = 2 * PANEL  # a task's columns: two panels, which in a gated layer are a gate and what it gates
_BLOCK_BYTES = 300_000  # the rows that a thread multiplies by strip after strip stay in its second-level cache
PHASES = 2


def in_strips(rows: Tensor, gated: bool) -> Tensor:
    """A weight's rows or a bias in the order of the strips, padded with zeros: [strips, 2, PANEL, ...]."""
    halves = rows.unflatten(0, (2 if gated else 1, -1))
    if missing := -halves.shape[1] % (PANEL if gated else STRIP):
        halves = torch.cat([halves, halves.new_zeros(len(halves), missing, *rows.shape[1:])], dim=1)
    return halves.unflatten(1, (-1, PANEL)).transpose(0, 1).reshape(-1, 2, PANEL, *rows.shape[1:])


def pack_panels(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] to [2, strips, inputs, PANEL], or to half as many pairs of inputs.

    A strip's two panels lie far apart, because a core reads two long runs of memory faster than one.
    """
    if weight.is_floating_point():
        order = stored_column(torch.arange(PANEL), weight.dtype == torch.bfloat16).argsort()
        return in_strips(weight, gated)[:, :, order].permute(1, 0, 3, 2)
    pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).contiguous()
    if weight.dtype == torch.int16:
        return in_strips(pairs.view(torch.int32), gated).permute(1, 0, 3, 2)
    return in_strips(pairs.view(torch.int16), gated).permute(1, 0, 3, 2).contiguous().view(torch.int8)


@routine
def new_room(rows: int, depth: int) -> np.ndarray:
    """For the rows as they enter a product: first each one's unit, then the rows."""
    return np.empty(rows * (1 + depth), np.float32)


@routine
def _share_preparation(
    team: Team, room: np.ndarray, x: np.ndarray, panels: np.ndarray, norm: np.ndarray, epsilon: float
) -> Team:
    """Normalise the rows, and round them if the product is in fixed point."""
    (rows, depth), words, done = x.shape, panels.shape[2], 0
    is_fixed_point = holds(panels, PAIRS) or holds(panels, int8)
    longest = longest_beside_int8(depth) if holds(panels, int8) else LONGEST
    normed = np.empty(depth, np.float32)
    while True:
        row = next_task(team, rows)
        if row < 0:
            break
        source, prepared = at(x, row * depth), at(room, rows + row * words)
        if len(norm):
            out = at(normed, 0) if is_fixed_point else prepared
            normalize_row(out, source, depth, at(norm, 0), len(norm) == 2, epsilon)
            source = out
        room[row] = 1
        if is_fixed_point:
            prepared[words - 1] = 0  # an odd depth leaves half a pair
            room[row] = round_row(as_shorts(prepared), source, depth, longest)
        done += 1
    keep(normed)
    return end_phase(team, done, rows)


@routine
def _finish_row(
    out: Pointer, count: int, sums: Pointer, unit: float, factors: Pointer, activation: int, add: bool
) -> None:
    scale, bias = factors, at(factors, STRIP)
    for i in range(0, count, LANES):
        value = fma(load(sums, i), load(scale, i) * unit, load(bias, i))
        if activation == Activation.GATED_SILU.value:
            value = times_sigmoid(value, value) * fma(
                load(sums, PANEL + i), load(scale, PANEL + i) * unit, load(bias, PANEL + i)
            )
        else:
            value = activate(value, activation)
        if add:
            value = value + load_until(out, i, count, 0.0)
        store_until(out, i, count, value)


@routine
def share_linear(
    team: Team,
    out: np.ndarray,
    x: np.ndarray,
    weights: tuple[np.ndarray, np.ndarray],
    activation: int,
    add: bool,
    norm: np.ndarray,
    epsilon: float,
    room: np.ndarray,
) -> Team:
    panels, factors = weights
    team = _share_preparation(team, room, x, panels, norm, epsilon)
    (rows, width), (_, strips, depth, line) = out.shape, panels.shape
    source = at(room, rows) if len(norm) or holds(panels, PAIRS) or holds(panels, int8) else at(x, 0)
    strip_width = PANEL if activation == Activation.GATED_SILU.value else STRIP
    blocks = ceil_div(rows, max(8 * ROWS, _BLOCK_BYTES // (4 * depth)))
    block_rows = ceil_div(rows, blocks * ROWS) * ROWS
    tasks = ceil_div(rows, block_rows) * strips
    sums, done = np.empty(block_rows * STRIP, np.float32), 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        first, strip = task // strips * block_rows, task % strips
        count, own_factors = min(block_rows, rows - first), at(factors, strip * 2 * STRIP)
        for i in range(0, 2 * STRIP, 16):
            prefetch(at(own_factors, i))
        multiply_two(
            count, at(sums, 0), at(source, first * depth), at(panels, strip * depth * line), depth, panels.size // 2
        )
        column = strip * strip_width
        columns = min(strip_width, width - column)
        for row in range(count):
            destination = at(out, (first + row) * width + column)
            _finish_row(destination, columns, at(sums, row * STRIP), room[first + row], own_factors, activation, add)
        done += 1
    keep(sums)
    return end_phase(team, done, tasks)


@kernel
def linear(
    out: np.ndarray,
    x: np.ndarray,
    panels: np.ndarray,
    factors: np.ndarray,
    activation: int,
    add: bool,
    norm: np.ndarray,
    epsilon: float,
    threads: int,
) -> None:
    """out: [rows, outputs], x: [rows, inputs]. factors: [strips, 2, STRIP], the scales and the biases.

    norm: [0, 1 or 2, inputs], for none, RMSNorm or LayerNorm.
    """
    room, counters = new_room(len(x), x.shape[1]), new_counters(PHASES, threads)
    for thread in prange(threads):
        team = at(counters, 0), np.int64(thread), threads
        share_linear(team, out, x, (panels, factors), activation, add, norm, epsilon, room)
