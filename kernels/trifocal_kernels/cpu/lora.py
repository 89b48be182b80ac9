"""Adds each row's own low-rank adapter to a layer's outputs.

The rows are sorted into blocks of one adapter, so that they share the reading of its factors. A block is first shrunk
by its adapter's `down`, and then expanded by its `up`. Both products are in float32, in the register tiles of
`panel.py`, so a row's bits do not depend on its block.
"""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.arrays import AdapterBlocks, PackedLora
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.lora_packing import PIECE
from trifocal_kernels.cpu.panel import multiply
from trifocal_kernels.cpu.simd import (
    Pointer,
    at,
    bytes_after,
    copy_floats,
    fma,
    keep_alive,
    load,
    load_until,
    store_until,
)
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS
from trifocal_kernels.cpu.team import Team, end_phase, new_counters, next_task

PHASES = 2
_BLOCK_ROWS = 4 * ROWS
_PREFETCH = 2048  # bytes ahead of the factor being read


@kernel
def sort_into_blocks(adapters: np.ndarray) -> AdapterBlocks:
    """Sort the rows that have an adapter by it, and cut them into blocks of one adapter."""
    rows = np.empty(len(adapters), np.int32)
    starts = np.empty(len(adapters) + 1, np.int32)
    block_adapters = np.empty(len(adapters), np.int32)
    last_adapter = -1
    for adapter in adapters:
        last_adapter = max(last_adapter, adapter)
    places = 0
    blocks = 0
    for adapter in range(last_adapter + 1):
        first_place = places
        for row in range(len(adapters)):
            if adapters[row] != adapter:
                continue
            if (places - first_place) % _BLOCK_ROWS == 0:
                starts[blocks] = places
                block_adapters[blocks] = adapter
                blocks += 1
            rows[places] = row
            places += 1
    starts[blocks] = places
    return AdapterBlocks(rows[:places], starts[: blocks + 1], block_adapters[:blocks])


@routine
def _gather(room: Pointer, x: np.ndarray, rows: np.ndarray) -> Pointer:
    """Return these ascending rows of `x` one after the other. Unless they lie so already, they are copied to `room`."""
    inputs = x.shape[1]
    if rows[-1] - rows[0] == len(rows) - 1:
        return at(x, rows[0] * inputs)
    for index in range(len(rows)):
        copy_floats(at(room, index * inputs), at(x, rows[index] * inputs), inputs)
    return room


@routine
def _team_shrink(team: Team, shrunk: Pointer, x: np.ndarray, lora: PackedLora, blocks: AdapterBlocks) -> Team:
    """Multiply each block by its adapter's `down`. A task is one block times one panel, if its adapter has so many."""
    inputs = x.shape[1]
    most_panels = lora.width // PANEL
    room = np.empty(min(len(x), _BLOCK_ROWS) * inputs, np.float32)
    source = at(room, 0)
    gathered_block = -1
    tasks = len(blocks.adapters) * most_panels
    done = 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        done += 1
        block, number = divmod(task, most_panels)
        adapter = blocks.adapters[block]
        if adapter >= len(lora.adapters):
            continue
        first_line, panels, _, _ = lora.adapters[adapter]
        if number >= panels:
            continue
        start, stop = blocks.starts[block], blocks.starts[block + 1]
        if block != gathered_block:
            source = _gather(at(room, 0), x, blocks.rows[start:stop])
            gathered_block = block
        out = at(shrunk, start * lora.width + number * PANEL)
        panel = at(lora.lines, (first_line + number * inputs) * PANEL)
        ahead = bytes_after(panel, _PREFETCH)
        multiply(stop - start, out, lora.width, source, inputs, panel, inputs, np.bool_(False), ahead)
    keep_alive(room)
    return end_phase(team, done, tasks)


@routine
def _expand_piece(
    y: np.ndarray, rows: np.ndarray, shrunk: Pointer, lora: PackedLora, piece: int, sums: Pointer
) -> None:
    """Add one piece of `up` to a tile's rows of `y`. `sums` is room for [ROWS, PIECE]."""
    first_line, rank, first_rank, first_output, outputs = lora.pieces[piece]
    source = at(shrunk, first_rank)
    stride = np.int64(PIECE)  # as a plain integer, or Numba would compile the tiles again for the constant
    for column in range(0, outputs, PANEL):
        panel = at(lora.lines, first_line * PANEL + column * rank)
        ahead = bytes_after(panel, _PREFETCH)
        multiply(len(rows), at(sums, column), stride, source, lora.width, panel, np.int64(rank), np.bool_(False), ahead)
    scale = lora.scales[piece]
    for index in range(len(rows)):
        out = at(y, rows[index] * y.shape[1] + first_output)
        for i in range(0, outputs, LANES):
            store_until(out, i, outputs, fma(load(sums, index * PIECE + i), scale, load_until(out, i, outputs, 0.0)))


@routine
def _team_expand(team: Team, y: np.ndarray, shrunk: Pointer, lora: PackedLora, blocks: AdapterBlocks) -> Team:
    """Add each shrunk block times its adapter's `up`. A task is one block times one piece, if there are so many."""
    sums = np.empty(ROWS * PIECE, np.float32)
    tasks = len(blocks.adapters) * lora.most_pieces
    done = 0
    while True:
        task = next_task(team, tasks)
        if task < 0:
            break
        done += 1
        block, number = divmod(task, lora.most_pieces)
        adapter = blocks.adapters[block]
        if adapter >= len(lora.adapters):
            continue
        _, _, first_piece, pieces = lora.adapters[adapter]
        if number >= pieces:
            continue
        stop = blocks.starts[block + 1]
        for start in range(blocks.starts[block], stop, ROWS):
            rows = blocks.rows[start : min(start + ROWS, stop)]
            _expand_piece(y, rows, at(shrunk, start * lora.width), lora, first_piece + number, at(sums, 0))
    keep_alive(sums)
    return end_phase(team, done, tasks)


@routine
def team_add_lora(
    team: Team,
    y: np.ndarray,  # [rows, outputs]
    x: np.ndarray,  # [rows, inputs]
    lora: PackedLora,
    blocks: AdapterBlocks,
    workspace: np.ndarray,  # room for [rows, lora.width]
) -> Team:
    """Compute `Kernels.add_lora`."""
    shrunk = at(workspace, 0)
    team = _team_shrink(team, shrunk, x, lora, blocks)
    return _team_expand(team, y, shrunk, lora, blocks)


@kernel
def add_lora(y: np.ndarray, x: np.ndarray, lora: PackedLora, blocks: AdapterBlocks, threads: int) -> None:
    workspace = np.empty(len(x) * lora.width, np.float32)
    counters = new_counters(PHASES, threads)
    for thread in prange(threads):
        team = Team(at(counters, 0), np.int64(thread), threads)
        team_add_lora(team, y, x, lora, blocks, workspace)
