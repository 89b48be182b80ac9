"""Linear layers on packed weights, with the norm before and the bias, activation and residual after."""

import numpy as np
from numba import int8, prange

from trifocal_kernels.cpu.arrays import NormArrays, PackedWeight
from trifocal_kernels.cpu.fixed_point import LONGEST, longest_beside_int8, round_row
from trifocal_kernels.cpu.functions import activate, times_sigmoid
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.packing import STRIP
from trifocal_kernels.cpu.panel import multiply_two
from trifocal_kernels.cpu.simd import (
    PAIRS,
    Pointer,
    as_shorts,
    at,
    fma,
    has_dtype,
    keep_alive,
    load,
    load_until,
    prefetch,
    store_until,
)
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.team import Team, ceil_div, end_phase, new_counters, next_task
from trifocal_kernels.operands import Activation

PHASES = 2  # the rows are prepared, and then multiplied
_BLOCK_BYTES = 300_000  # the rows that a thread multiplies by strip after strip stay in its second-level cache
_FLOATS_IN_CACHE_LINE = 16


@routine
def new_workspace(rows: int, inputs: int) -> np.ndarray:
    """Allocate space for the rows as they enter a product: first each one's fixed-point unit, then the rows."""
    return np.empty(rows * (1 + inputs), np.float32)


@routine
def _units_and_rows(workspace: np.ndarray, rows: int) -> tuple[Pointer, Pointer]:
    """Return the two parts of a workspace."""
    return at(workspace, 0), at(workspace, rows)


@routine
def _team_prepare(team: Team, workspace: np.ndarray, x: np.ndarray, panels: np.ndarray, norm: NormArrays) -> Team:
    """Normalise the rows, and round them if the product is in fixed point. A task is a row."""
    rows, inputs = x.shape
    depth = panels.shape[2]  # 32-bit words in a prepared row
    is_fixed_point = has_dtype(panels, PAIRS) or has_dtype(panels, int8)
    longest = longest_beside_int8(inputs) if has_dtype(panels, int8) else LONGEST
    units, prepared_rows = _units_and_rows(workspace, rows)
    normed = np.empty(inputs, np.float32)
    done = 0
    while True:
        row = next_task(team, rows)
        if row < 0:
            break
        source = at(x, row * inputs)
        prepared = at(prepared_rows, row * depth)
        if len(norm.vectors):
            out = at(normed, 0) if is_fixed_point else prepared
            normalize_row(out, source, inputs, at(norm.vectors, 0), len(norm.vectors) == 2, norm.epsilon)
            source = out
        units[row] = 1
        if is_fixed_point:
            prepared[depth - 1] = 0  # an odd number of inputs leaves half a pair
            units[row] = round_row(as_shorts(prepared), source, inputs, longest)
        done += 1
    keep_alive(normed)
    return end_phase(team, done, rows)


@routine
def _epilogue(
    out: Pointer, columns: int, sums: Pointer, unit: float, scales: Pointer, activation: int, accumulate: bool
) -> None:
    """Scale one row of a strip's sums, and apply the bias, the activation and the residual. Biases follow `scales`."""
    biases = at(scales, STRIP)
    for i in range(0, columns, LANES):
        value = fma(load(sums, i), load(scales, i) * unit, load(biases, i))
        if activation == Activation.GATED_SILU.value:
            up = fma(load(sums, PANEL + i), load(scales, PANEL + i) * unit, load(biases, PANEL + i))
            value = times_sigmoid(value, value) * up
        else:
            value = activate(value, activation)
        if accumulate:
            value = value + load_until(out, i, columns, 0.0)
        store_until(out, i, columns, value)


@routine
def team_linear(
    team: Team,
    out: np.ndarray,  # [rows, outputs]
    x: np.ndarray,  # [rows, inputs]
    weight: PackedWeight,
    activation: int,
    accumulate: bool,  # whether `out` holds a residual
    norm: NormArrays,
    workspace: np.ndarray,
) -> Team:
    """Compute `Kernels.linear` into `out`. A task is one block of rows times one strip."""
    panels, scales_and_biases = weight
    team = _team_prepare(team, workspace, x, panels, norm)

    rows, outputs = out.shape
    _, strips, depth, panel_width = panels.shape
    is_prepared = len(norm.vectors) > 0 or has_dtype(panels, PAIRS) or has_dtype(panels, int8)
    units, prepared_rows = _units_and_rows(workspace, rows)
    source = prepared_rows if is_prepared else at(x, 0)
    strip_outputs = PANEL if activation == Activation.GATED_SILU.value else STRIP
    blocks = ceil_div(rows, max(8 * ROWS, _BLOCK_BYTES // (4 * depth)))
    block_rows = ceil_div(rows, blocks * ROWS) * ROWS
    tasks = ceil_div(rows, block_rows) * strips
    sums = np.empty(block_rows * STRIP, np.float32)
    done = 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        first = task // strips * block_rows
        count = min(block_rows, rows - first)
        strip = task % strips
        scales = at(scales_and_biases, strip * 2 * STRIP)
        for i in range(0, 2 * STRIP, _FLOATS_IN_CACHE_LINE):
            prefetch(at(scales, i))
        first_panel = at(panels, strip * depth * panel_width)
        multiply_two(count, at(sums, 0), at(source, first * depth), first_panel, depth, panels.size // 2)

        column = strip * strip_outputs
        columns = min(strip_outputs, outputs - column)
        for row in range(count):
            destination = at(out, (first + row) * outputs + column)
            unit = units[first + row]
            _epilogue(destination, columns, at(sums, row * STRIP), unit, scales, activation, accumulate)
        done += 1
    keep_alive(sums)
    return end_phase(team, done, tasks)


@kernel
def linear(
    out: np.ndarray,
    x: np.ndarray,
    weight: PackedWeight,
    activation: int,
    accumulate: bool,
    norm: NormArrays,
    threads: int,
) -> None:
    workspace = new_workspace(len(x), x.shape[1])
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_linear(team, out, x, weight, activation, accumulate, norm, workspace)
