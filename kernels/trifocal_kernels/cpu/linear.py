"""Linear layers on packed weights, with the norm before and the bias, activation and residual after."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from trifocal_kernels.cpu.functions import activate, times_sigmoid
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.panel import multiply, stored_column
from trifocal_kernels.cpu.simd import Pointer, at, fma, keep, load, load_until, store_until
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.tasks import ceil_div, new_counters, next_task
from trifocal_kernels.operands import Activation

STRIP = 2 * PANEL  # a task's columns: two panels, which in a gated layer are a gate and what it gates
_BLOCK_BYTES = 300_000  # the rows that a thread multiplies by strip after strip stay in its second-level cache
_PREFETCH = 2048  # elements ahead of the weight being read
_FEW_ROWS = 16  # so few are normalised faster than threads start


def in_strips(rows: Tensor, gated: bool) -> Tensor:
    """A weight's rows or a bias in the order of the panels, padded with zeros: [panels, PANEL, ...]."""
    halves = rows.unflatten(0, (2 if gated else 1, -1))
    if missing := -halves.shape[1] % (PANEL if gated else STRIP):
        halves = torch.cat([halves, halves.new_zeros(len(halves), missing, *rows.shape[1:])], dim=1)
    return halves.unflatten(1, (-1, PANEL)).transpose(0, 1).flatten(0, 1)


def pack_panels(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] to [panels, inputs, PANEL]."""
    order = stored_column(torch.arange(PANEL), weight.dtype == torch.bfloat16).argsort()
    return in_strips(weight, gated)[:, order].transpose(1, 2)


@routine
def _finish_row(
    out: Pointer, count: int, sums: Pointer, scale: Pointer, bias: Pointer, activation: int, add: bool
) -> None:
    for i in range(0, count, LANES):
        value = fma(load(sums, i), load(scale, i), load(bias, i))
        if activation == Activation.GATED_SILU.value:
            value = times_sigmoid(value, value) * fma(
                load(sums, PANEL + i), load(scale, PANEL + i), load(bias, PANEL + i)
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
    strips = len(panels) // 2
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
        for half in range(2):
            panel = at(panels, (2 * strip + half) * depth * PANEL)
            ahead = at(panel, _PREFETCH)
            multiply(count, at(sums, half * PANEL), STRIP, at(x, first * depth), depth, panel, depth, False, ahead)
        column = strip * strip_width
        columns = min(strip_width, width - column)
        for row in range(count):
            destination = at(out, (first + row) * width + column)
            _finish_row(
                destination,
                columns,
                at(sums, row * STRIP),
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
    rows, depth = x.shape
    source = np.empty_like(x) if len(norm) else x
    if len(norm) and rows <= _FEW_ROWS:
        for row in range(rows):
            normalize_row(at(source, row * depth), at(x, row * depth), depth, at(norm, 0), len(norm) == 2, epsilon)
    elif len(norm):
        for row in prange(rows):
            normalize_row(at(source, row * depth), at(x, row * depth), depth, at(norm, 0), len(norm) == 2, epsilon)
    counters = new_counters(threads)
    for thread in prange(threads):
        _work(out, source, panels, scale, bias, activation, add, at(counters, 0), np.int64(thread), threads)
