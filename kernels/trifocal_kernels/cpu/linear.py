"""Linear layers on packed weights, with the norm before and the bias, activation and residual after."""

import numpy as np
from numba import int8, prange
from numba.extending import register_jitable

from trifocal_kernels.cpu.arrays import NormArrays, PackedWeight
from trifocal_kernels.cpu.fixed_point import LONGEST, longest_beside_int8, round_row
from trifocal_kernels.cpu.functions import activate, times_sigmoid
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.packing import STRIP
from trifocal_kernels.cpu.panel import multiply_two
from trifocal_kernels.cpu.simd import (
    FLOATS_IN_CACHE_LINE,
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


@register_jitable
def workspace_width(inputs: int) -> int:
    """Return the floats that a row needs as it enters a product. The rows' fixed-point units come before the rows."""
    return 1 + inputs


@routine
def most_block_rows(depth: int) -> int:
    return max(8 * ROWS, _BLOCK_BYTES // (4 * depth))


@routine
def team_prepare(
    team: Team, workspace: np.ndarray, x: np.ndarray, panels: np.ndarray, norm: NormArrays
) -> tuple[Team, Pointer, Pointer]:
    """Normalise the rows, and round them if the product is in fixed point. A task is a row.

    Returns the team, each row's unit, and the [rows, depth] words to multiply.
    """
    rows, inputs = x.shape
    depth = panels.shape[2]  # 32-bit words in a prepared row
    is_fixed_point = has_dtype(panels, PAIRS) or has_dtype(panels, int8)
    longest = longest_beside_int8(inputs) if has_dtype(panels, int8) else LONGEST
    units = at(workspace, 0)
    prepared_rows = at(workspace, rows)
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
    is_prepared = is_fixed_point or len(norm.vectors) > 0
    return end_phase(team, done, rows), units, prepared_rows if is_prepared else at(x, 0)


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
def multiply_strip(
    out: Pointer,  # [rows, outputs]
    outputs: int,
    x: Pointer,  # [rows, depth], prepared
    units: Pointer,
    rows: int,
    weight: PackedWeight,
    first_strip: int,  # of this layer, in a stack
    strip: int,
    activation: int,
    accumulate: bool,
    sums: Pointer,  # room for [rows, STRIP]
) -> None:
    """Compute one strip's columns of a block of rows."""
    panels, scales_and_biases = weight
    _, _, depth, panel_width = panels.shape
    scales = at(scales_and_biases, (first_strip + strip) * 2 * STRIP)
    for i in range(0, 2 * STRIP, FLOATS_IN_CACHE_LINE):
        prefetch(at(scales, i))
    multiply_two(rows, sums, x, at(panels, (first_strip + strip) * depth * panel_width), depth, panels.size // 2)

    strip_outputs = PANEL if activation == Activation.GATED_SILU.value else STRIP
    column = strip * strip_outputs
    columns = min(strip_outputs, outputs - column)
    for row in range(rows):
        destination = at(out, row * outputs + column)
        _epilogue(destination, columns, at(sums, row * STRIP), units[row], scales, activation, accumulate)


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
    team, units, source = team_prepare(team, workspace, x, weight.panels, norm)

    rows, outputs = out.shape
    _, strips, depth, _ = weight.panels.shape
    blocks = ceil_div(rows, most_block_rows(depth))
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
        multiply_strip(
            at(out, first * outputs),
            outputs,
            at(source, first * depth),
            at(units, first),
            count,
            weight,
            np.int64(0),
            task % strips,
            activation,
            accumulate,
            at(sums, 0),
        )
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
    workspace = np.empty(len(x) * workspace_width(x.shape[1]), np.float32)
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_linear(team, out, x, weight, activation, accumulate, norm, workspace)
