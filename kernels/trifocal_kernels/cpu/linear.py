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
from trifocal_kernels.cpu.simd import PAIRS, Pointer, at, fma, holds, keep, load, load_until, store_until
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.tasks import ceil_div, new_counters, next_task
from trifocal_kernels.operands import Activation

STRIP = 2 * PANEL  # a task's columns: two panels, which in a gated layer are a gate and what it gates
_BLOCK_BYTES = 300_000  # the rows that a thread multiplies by strip after strip stay in its second-level cache
_FEW_ROWS = 16  # so few are prepared faster than threads start


def in_strips(rows: Tensor, gated: bool) -> Tensor:
    """A weight's rows or a bias in the order of the panels, padded with zeros: [panels, PANEL, ...]."""
    halves = rows.unflatten(0, (2 if gated else 1, -1))
    if missing := -halves.shape[1] % (PANEL if gated else STRIP):
        halves = torch.cat([halves, halves.new_zeros(len(halves), missing, *rows.shape[1:])], dim=1)
    return halves.unflatten(1, (-1, PANEL)).transpose(0, 1).flatten(0, 1)


def pack_panels(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] to [panels, inputs, PANEL], or to half as many pairs of inputs."""
    if not weight.is_floating_point():
        pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).contiguous()
        if weight.dtype == torch.int16:
            return in_strips(pairs.view(torch.int32), gated).transpose(1, 2)
        return in_strips(pairs.view(torch.int16), gated).transpose(1, 2).contiguous().view(torch.int8)
    order = stored_column(torch.arange(PANEL), weight.dtype == torch.bfloat16).argsort()
    return in_strips(weight, gated)[:, order].transpose(1, 2)


@routine
def _prepare_row(
    row: int,
    normed: np.ndarray,
    pairs: np.ndarray,
    units: np.ndarray,
    x: np.ndarray,
    norm: np.ndarray,
    epsilon: float,
    longest: float,
) -> None:
    depth, paired = x.shape[1], at(pairs, row * pairs.shape[1])
    if len(norm):
        normalize_row(at(normed, row * depth), at(x, row * depth), depth, at(norm, 0), len(norm) == 2, epsilon)
    if pairs.size:
        pairs[row, -1] = 0
        units[row] = round_row(paired, at(normed, row * depth), depth, longest)


@routine
def _finish_row(
    out: Pointer, count: int, sums: Pointer, unit: float, scale: Pointer, bias: Pointer, activation: int, add: bool
) -> None:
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
def _work(
    out: np.ndarray,
    x: np.ndarray,
    units: np.ndarray,
    panels: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    activation: int,
    add: bool,
    counters: Pointer,
    thread: int,
    threads: int,
) -> None:
    rows, depth = x.shape
    width = out.shape[1]
    strips, size = len(panels) // 2, panels[0].size
    strip_width = PANEL if activation == Activation.GATED_SILU.value else STRIP
    blocks = ceil_div(rows, max(8 * ROWS, _BLOCK_BYTES // (4 * depth)))
    block_rows = ceil_div(rows, blocks * ROWS) * ROWS
    sums = np.empty(block_rows * STRIP, np.float32)
    while True:
        task = next_task(counters, thread, threads, blocks * strips)
        if task < 0:
            break
        first, strip = task // strips * block_rows, task % strips
        count = min(block_rows, rows - first)
        multiply_two(count, at(sums, 0), at(x, first * depth), at(panels, 2 * strip * size), depth, size)
        column = strip * strip_width
        columns = min(strip_width, width - column)
        for row in range(count):
            destination = at(out, (first + row) * width + column)
            _finish_row(
                destination,
                columns,
                at(sums, row * STRIP),
                units[first + row],
                at(scale, strip * STRIP),
                at(bias, strip * STRIP),
                activation,
                add,
            )
    keep(sums)


@kernel
def linear(
    out: np.ndarray,
    x: np.ndarray,
    panels: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    activation: int,
    add: bool,
    norm: np.ndarray,
    epsilon: float,
    threads: int,
) -> None:
    """out: [rows, outputs], x: [rows, inputs]. norm: [0, 1 or 2, inputs], for none, RMSNorm or LayerNorm."""
    rows = len(x)
    source, units = np.empty_like(x) if len(norm) else x, np.ones(rows, np.float32)
    is_paired = holds(panels, PAIRS) or holds(panels, int8)
    pairs = np.empty((rows, 2 * panels.shape[1] * is_paired), np.int16)
    longest = longest_beside_int8(x.shape[1]) if holds(panels, int8) else LONGEST
    if rows <= _FEW_ROWS:
        for row in range(rows):
            _prepare_row(row, source, pairs, units, x, norm, epsilon, longest)
    elif len(norm) or is_paired:
        for row in prange(rows):
            _prepare_row(np.int64(row), source, pairs, units, x, norm, epsilon, longest)
    if is_paired:
        source = pairs.view(np.float32)
    counters = new_counters(threads)
    for thread in prange(threads):
        _work(out, source, units, panels, scale, bias, activation, add, at(counters, 0), np.int64(thread), threads)
