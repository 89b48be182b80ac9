"""Rounds a weight of bfloat16 to int16 on its way into the panels that `linear.py` reads.

Large models have a few inputs that are thousands of times the usual size. Where their weights are of the usual size,
those inputs make up most of each output, and fixed point loses less of it than bfloat16 does. Where their weights are
small, they would only make the other inputs coarse. So each column of a weight is divided by its size, and its input is
multiplied by that: no column is small any more.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numba import prange

from trifocal_kernels.cpu.arena import Arena
from trifocal_kernels.cpu.arrays import NO_ORDERS, PackedWeight, as_array
from trifocal_kernels.cpu.fixed_point import LONGEST, round_row
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.packing import STRIP, Unpacked, beside_strips, in_strips
from trifocal_kernels.cpu.simd import (
    Pointer,
    as_integers,
    as_shorts,
    at,
    copysign,
    keep_alive,
    lane_sum,
    load_until,
    maximum,
    splat,
    store_until,
)
from trifocal_kernels.cpu.target import LANES, PANEL

_PADDING = -1  # in place of the row that a panel's column holds
_PARTS = 16  # in which rows are added up, whatever the number of threads, so that the sizes do not depend on it
_HIGHEST_PEAK = 2  # times the usual size, to which a small column's largest entry may be raised
_SMALLEST_SIZE = 1e-9  # which a column of zeros gets


def pack_in_fixed_point(layers: Iterable[Unpacked], count: int, is_gated: bool, arena: Arena) -> PackedWeight:
    """Pack `count` layers of one shape as `pack_weights` does."""
    for index, layer in enumerate(layers):
        outputs, inputs = layer.weight.shape
        if index == 0:
            rows = in_strips(torch.arange(outputs) - _PADDING, is_gated).contiguous() + _PADDING
            strips = len(rows)
            depth = (inputs + 1) // 2
            panels = arena.empty([2, count * strips, depth, PANEL], torch.int32).numpy()
            scales_and_biases = arena.empty([count, strips, 2, STRIP], torch.float32)
            column_sizes = arena.empty([count, inputs], torch.float32).numpy()
        weight = as_array(layer.weight.contiguous())
        column_sizes[index] = _column_sizes(weight)
        units = torch.empty(outputs)
        _round_into_panels(panels, index * strips, units.numpy(), weight, 1 / column_sizes[index], rows.numpy())
        scales_and_biases[index] = beside_strips(layer.scale * units, layer.bias, is_gated)
    return PackedWeight(panels, scales_and_biases.flatten(0, 1).numpy(), depth, NO_ORDERS, column_sizes)


def _column_sizes(weight: np.ndarray) -> np.ndarray:
    """Return each column's mean magnitude, on which one large entry has little effect.

    A column that is small but for a few entries keeps the usual size, or those would make their own rows coarse.
    """
    outputs, inputs = weight.shape
    totals = np.zeros((_PARTS, inputs), np.float32)
    peaks = np.zeros((_PARTS, inputs), np.float32)
    _measure_columns(totals, peaks, weight)
    means = totals.sum(0) / outputs
    usual = np.partition(means, inputs // 2)[inputs // 2]
    return np.maximum(means, np.minimum(usual, peaks.max(0) / _HIGHEST_PEAK)) + _SMALLEST_SIZE


@kernel
def _measure_columns(totals: np.ndarray, peaks: np.ndarray, weight: np.ndarray) -> None:
    outputs, inputs = weight.shape
    for index in prange(_PARTS):
        part = np.int64(index)
        first = outputs * part // _PARTS
        end = outputs * (part + 1) // _PARTS
        _measure_rows(at(totals, part * inputs), at(peaks, part * inputs), weight, first, end)


@routine
def _measure_rows(totals: Pointer, peaks: Pointer, weight: np.ndarray, first: int, end: int) -> None:
    """Each row's magnitudes count beside their own mean, as each row will have a unit of its own."""
    inputs = weight.shape[1]
    room = np.empty(inputs, np.float32)
    values = at(room, 0)
    for row in range(first, end):
        _widen(values, at(weight, row * inputs), inputs)
        total = splat(0.0)
        for i in range(0, inputs, LANES):
            total = total + copysign(load_until(values, i, inputs, 0.0), 1.0)
        mean = lane_sum(total) / inputs
        if 1e-30 < mean < np.inf:  # a row of zeros says nothing, and one with a NaN must not spoil the others
            for i in range(0, inputs, LANES):
                size = copysign(load_until(values, i, inputs, 0.0), 1.0) * (1 / mean)
                store_until(totals, i, inputs, size + load_until(totals, i, inputs, 0.0))
                store_until(peaks, i, inputs, maximum(size, load_until(peaks, i, inputs, 0.0)))
    keep_alive(room)


@kernel
def _round_into_panels(
    panels: np.ndarray, first_strip: int, units: np.ndarray, weight: np.ndarray, factors: np.ndarray, rows: np.ndarray
) -> None:
    """Fill one layer's strips, and `units` with what a unit is worth in each output. `rows` is [strips, 2, PANEL]."""
    for strip in prange(len(rows)):
        for half in range(2):
            _round_into_panel(panels[half, first_strip + np.int64(strip)], units, weight, factors, rows[strip, half])


@routine
def _round_into_panel(
    panel: np.ndarray, units: np.ndarray, weight: np.ndarray, factors: np.ndarray, rows: np.ndarray
) -> None:
    """Round PANEL rows of a weight, times each column's factor, and write them as [pairs of inputs, PANEL]."""
    depth = len(panel)
    inputs = weight.shape[1]
    room = np.empty(inputs, np.float32)
    pairs = np.zeros((PANEL, depth), np.int32)
    for column in range(PANEL):
        row = rows[column]
        if row != _PADDING:
            _widen(at(room, 0), at(weight, row * inputs), inputs)
            for i in range(inputs):
                room[i] *= factors[i]
            units[row] = round_row(as_shorts(at(pairs, column * depth)), at(room, 0), inputs, LONGEST)
    keep_alive(room)
    for step in range(depth):
        for column in range(PANEL):
            panel[step, column] = pairs[column, step]


@routine
def _widen(out: Pointer, bfloats: Pointer, count: int) -> None:
    bits = as_integers(out)
    for i in range(count):
        bits[i] = bfloats[i] << 16
