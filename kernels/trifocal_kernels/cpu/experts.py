"""A mixture of experts. Each chosen expert's weights are read once for a block of its rows (see `routing.py`).

The products are those of `linear.py`, and a row's experts are added up from the best on, whatever the other rows chose.
"""

import numpy as np
from numba import carray, prange

from trifocal_kernels.cpu import routing
from trifocal_kernels.cpu.arrays import PackedWeight
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.linear import most_block_rows, multiply_strip, prepare_row
from trifocal_kernels.cpu.packing import STRIP
from trifocal_kernels.cpu.routing import WORDS_FOR_PAIR, Routes, routes_in, team_route
from trifocal_kernels.cpu.simd import at, fma, keep_alive, load_until, splat, store_until
from trifocal_kernels.cpu.target import LANES
from trifocal_kernels.cpu.team import Team, end_phase, new_counters, next_task
from trifocal_kernels.operands import Activation, Experts

PHASES = routing.PHASES + 3  # two products, and the sum


def workspace_width(experts: Experts) -> int:
    """Return the floats that a row needs: for its pairs' outputs, activations and routes."""
    return experts.active * (experts.gate_up.inputs + experts.down.inputs + WORDS_FOR_PAIR)


@routine
def _team_multiply(
    team: Team,
    out: np.ndarray,  # [places, outputs]
    x: np.ndarray,  # [rows, inputs] for the gated layer, and [places, inputs] for the other
    stack: PackedWeight,
    activation: int,
    count: int,
    routes: Routes,
    blocks: int,
    block_rows: int,
) -> Team:
    """Put each pair through one layer of its expert. A task is one block times one strip."""
    inputs = x.shape[1]
    outputs = out.shape[1]
    depth = stack.depth
    strips = stack.panels.shape[1] // count
    scratch = np.empty(block_rows * (STRIP + depth + 1) + inputs + depth, np.float32)
    sums = at(scratch, 0)  # [block_rows, STRIP]
    rows = at(sums, block_rows * STRIP)  # [block_rows, depth]
    units = at(rows, block_rows * depth)  # [block_rows]
    room = at(units, block_rows)
    prepared_block = -1
    tasks = blocks * strips
    done = 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        block, strip = divmod(task, strips)
        first = routes.block_stops[block - 1] if block else 0
        size = routes.block_stops[block] - first
        expert = np.int64(routes.block_experts[block])
        if block != prepared_block:
            for index in range(size):
                row = routes.rows[first + index] if activation == Activation.GATED_SILU.value else first + index
                units[index] = prepare_row(at(rows, index * depth), at(x, row * inputs), inputs, stack, expert, room)
            prepared_block = block
        first_strip = expert * strips
        results = at(out, first * outputs)
        multiply_strip(
            results, outputs, rows, units, size, stack, first_strip, strip, activation, np.bool_(False), sums
        )
        done += 1
    keep_alive(scratch)
    return end_phase(team, done, tasks)


@routine
def _team_add_up(
    team: Team, out: np.ndarray, outputs: np.ndarray, routes: Routes, active: int, accumulate: bool
) -> Team:
    """Weigh and add up each row's pairs' outputs. A task is a row."""
    rows, hidden = out.shape
    done = 0
    while True:
        row = next_task(team, rows)
        if row < 0:
            break
        result = at(out, row * hidden)
        for i in range(0, hidden, LANES):
            total = splat(0.0)
            for pair in range(row * active, (row + 1) * active):
                output = at(outputs, routes.places[pair] * hidden)
                total = fma(load_until(output, i, hidden, 0.0), routes.shares[pair], total)
            if accumulate:
                total = total + load_until(result, i, hidden, 0.0)
            store_until(result, i, hidden, total)
        done += 1
    return end_phase(team, done, rows)


@routine
def team_mix_experts(
    team: Team,
    out: np.ndarray,  # [rows, hidden]
    x: np.ndarray,  # [rows, hidden]
    logits: np.ndarray,  # [rows, experts]
    gate_up: PackedWeight,
    down: PackedWeight,
    width: int,  # of an expert
    active: int,
    accumulate: bool,  # whether `out` holds a residual
    workspace: np.ndarray,
) -> Team:
    """Compute `Kernels.mix_experts` into `out`."""
    rows, hidden = x.shape
    count = logits.shape[1]
    pairs = rows * active
    outputs = carray(at(workspace, 0), (pairs, hidden))
    gated = carray(at(workspace, pairs * hidden), (pairs, width))
    routes = routes_in(at(workspace, pairs * (hidden + width)), pairs)
    block_rows = min(rows, most_block_rows(max(gate_up.depth, down.depth)))

    team, blocks = team_route(team, routes, logits, active, block_rows)
    # As plain integers, or Numba would compile the products once for each constant.
    swiglu = np.int64(Activation.GATED_SILU.value)
    none = np.int64(Activation.NONE.value)
    team = _team_multiply(team, gated, x, gate_up, swiglu, count, routes, blocks, block_rows)
    team = _team_multiply(team, outputs, gated, down, none, count, routes, blocks, block_rows)
    return _team_add_up(team, out, outputs, routes, active, accumulate)


@kernel
def mix_experts(
    out: np.ndarray,
    x: np.ndarray,
    logits: np.ndarray,
    gate_up: PackedWeight,
    down: PackedWeight,
    width: int,
    active: int,
    accumulate: bool,
    workspace: np.ndarray,
    threads: int,
) -> None:
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_mix_experts(team, out, x, logits, gate_up, down, width, active, accumulate, workspace)
