"""Linear layers on packed weights, with the norm before and the bias, activation and residual after."""

from typing import Any

import numpy as np
from numba import int8, prange
from numba.extending import overload, register_jitable

from trifocal_kernels.cpu.arrays import NormArrays, PackedWeight
from trifocal_kernels.cpu.fixed_point import LONGEST, longest_beside_int8, round_row
from trifocal_kernels.cpu.functions import activate, times_sigmoid
from trifocal_kernels.cpu.grouped_panel import multiply_groups
from trifocal_kernels.cpu.jit import ROUTINE_OPTIONS, kernel, routine
from trifocal_kernels.cpu.norm import normalize_row
from trifocal_kernels.cpu.packing import STRIP
from trifocal_kernels.cpu.panel import multiply_panels
from trifocal_kernels.cpu.simd import (
    FLOATS_IN_CACHE_LINE,
    GROUPED_INT8,
    IN_GROUPS,
    INT4,
    PAIRS,
    Pointer,
    as_shorts,
    at,
    copy_floats,
    fma,
    has_dtype,
    keep_alive,
    load,
    load_until,
    prefetch,
    prefetch_for_later,
    store_until,
)
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.team import TASKS_PER_THREAD, Team, ceil_div, end_phase, new_counters, next_task
from trifocal_kernels.operands import Activation
from trifocal_kernels.quantization import NO_INPUT

PHASES = 2  # the rows are prepared, and then multiplied
_BLOCK_BYTES = 300_000  # the rows that a thread multiplies by strip after strip stay in its second-level cache


@register_jitable
def workspace_width(weight: PackedWeight) -> int:
    """Return the floats that a row needs as it enters a product. The rows' fixed-point units come before the rows."""
    return 1 + weight.depth


@routine
def most_block_rows(depth: int) -> int:
    return max(8 * ROWS, _BLOCK_BYTES // (4 * depth))


@routine
def rows_in_task(rows: int, depth: int, strips: int, threads: int) -> int:
    """Return the most rows in a task. Many threads get smaller blocks, but none that would waste its weights."""
    for_threads = min(ceil_div(TASKS_PER_THREAD * threads, strips), rows // (2 * ROWS))
    blocks = max(ceil_div(rows, most_block_rows(depth)), for_threads)
    return ceil_div(rows, blocks * ROWS) * ROWS


@routine
def _is_in_integer_groups(panels: np.ndarray) -> bool:
    return has_dtype(panels, INT4) or has_dtype(panels, GROUPED_INT8)


@routine
def _is_fixed_point(panels: np.ndarray) -> bool:
    return has_dtype(panels, PAIRS) or has_dtype(panels, int8) or _is_in_integer_groups(panels)


@routine
def _longest_row(panels: np.ndarray, inputs: int) -> float:
    """Return the greatest length that a rounded row may have beside these panels."""
    if _is_in_integer_groups(panels):
        return np.inf  # a group is too short to overflow
    return longest_beside_int8(inputs) if has_dtype(panels, int8) else LONGEST


@routine
def _gather(out: Pointer, size: int, row: Pointer, order: Pointer, columns: int) -> None:
    for column in range(size):
        source = order[column] if column < columns else NO_INPUT
        out[column] = 0 if source == NO_INPUT else row[source]


@routine
def prepare_row(out: Pointer, x: Pointer, inputs: int, weight: PackedWeight, layer: int, room: Pointer) -> np.float32:
    """Write a row as the `depth` words that one layer of a stack multiplies, and return what its unit is worth.

    `room` is for `inputs + depth` floats, and may begin with `x`.
    """
    panels = weight.panels
    depth = weight.depth
    if len(weight.column_sizes):
        sizes = at(weight.column_sizes, layer * inputs)
        for i in range(0, inputs, LANES):
            store_until(room, i, inputs, load_until(x, i, inputs, 0.0) * load_until(sizes, i, inputs, 0.0))
        x = room

    is_fixed_point = _is_fixed_point(panels)
    words = at(room, inputs) if len(weight.orders) else out
    for word in range(inputs // 2 if is_fixed_point else inputs, depth):
        words[word] = 0
    unit = np.float32(1)
    if is_fixed_point:
        unit = round_row(as_shorts(words), x, inputs, _longest_row(panels, inputs))
    else:
        copy_floats(words, x, inputs)

    if len(weight.orders):
        columns = weight.orders.shape[1]
        order = at(weight.orders, layer * columns)
        if is_fixed_point:
            _gather(as_shorts(out), 2 * depth, as_shorts(words), order, columns)
        else:
            _gather(out, depth, words, order, columns)
    return unit


@routine
def _team_prepare(
    team: Team, workspace: np.ndarray, x: np.ndarray, weight: PackedWeight, norm: NormArrays
) -> tuple[Team, Pointer, Pointer]:
    """Normalise and prepare the rows. A task is a row. Returns the team, the units, and the [rows, depth] words."""
    rows, inputs = x.shape
    depth = weight.depth
    is_ready = not (_is_fixed_point(weight.panels) or len(norm.vectors) or depth != inputs or len(weight.orders))
    units = at(workspace, 0)
    prepared = at(workspace, rows)
    scratch = np.empty(inputs + depth, np.float32)
    room = at(scratch, 0)
    done = 0
    while True:
        row = next_task(team, rows)
        if row < 0:
            break
        source = at(x, row * inputs)
        if len(norm.vectors):
            normalize_row(room, source, inputs, at(norm.vectors, 0), len(norm.vectors) == 2, norm.epsilon)
            source = room
        units[row] = (
            1 if is_ready else prepare_row(at(prepared, row * depth), source, inputs, weight, np.int64(0), room)
        )
        done += 1
    keep_alive(scratch)
    return end_phase(team, done, rows), units, at(x, 0) if is_ready else prepared


def _multiply(rows: int, out: Pointer, x: Pointer, panels: np.ndarray, strip: int, depth: int) -> None:
    """Stands for the inner loop of the panels' format. No other is compiled."""


@overload(_multiply, strict=False, jit_options=ROUTINE_OPTIONS)
def _choose_inner_loop(rows: Any, out: Any, x: Any, panels: Any, strip: Any, depth: Any) -> Any:
    return multiply_groups if panels.dtype in IN_GROUPS else multiply_panels


@routine
def _epilogue(
    out: Pointer,  # the strip's first column of [rows, outputs]
    outputs: int,
    columns: int,
    sums: Pointer,  # [rows, STRIP]
    units: Pointer,
    rows: int,
    scales: Pointer,  # [STRIP], and then as many biases
    activation: int,
    accumulate: bool,
) -> None:
    """Scale a strip's sums, and apply the bias, the activation and the residual."""
    biases = at(scales, STRIP)
    for row in range(rows):
        # Rows lie too far apart for the processor to foresee them, so fetch this row's part of the next strip.
        for i in range(columns, 2 * columns, FLOATS_IN_CACHE_LINE):
            prefetch_for_later(at(out, i + FLOATS_IN_CACHE_LINE - 1))
        unit = units[row]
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
        out = at(out, outputs)
        sums = at(sums, STRIP)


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
    scales = at(weight.scales_and_biases, (first_strip + strip) * 2 * STRIP)
    for i in range(0, 2 * STRIP, FLOATS_IN_CACHE_LINE):
        prefetch(at(scales, i))
    _multiply(rows, sums, x, weight.panels, first_strip + strip, weight.depth)

    strip_outputs = PANEL if activation == Activation.GATED_SILU.value else STRIP
    column = strip * strip_outputs
    columns = min(strip_outputs, outputs - column)
    _epilogue(at(out, column), outputs, columns, sums, units, rows, scales, activation, accumulate)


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
    team, units, source = _team_prepare(team, workspace, x, weight, norm)

    rows, outputs = out.shape
    strips = weight.panels.shape[1]
    depth = weight.depth
    block_rows = rows_in_task(rows, depth, strips, team.threads)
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
    workspace = np.empty(len(x) * workspace_width(weight), np.float32)
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_linear(team, out, x, weight, activation, accumulate, norm, workspace)
