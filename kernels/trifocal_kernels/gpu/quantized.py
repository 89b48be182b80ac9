"""The product with a quantised weight, for any number of rows. The weight is widened in registers, a tile at a time.

Few rows make too few tiles to fill a card, so their columns are split as well. Each split stores its sums, and the last
to finish adds them up, in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.gpu.card import Card
from trifocal_kernels.gpu.weights import PackedWeight, add_product, in_order, load_tile
from trifocal_kernels.operands import Linear

_BAND_TILES = 8  # tiles of rows that go over the outputs together, and find each other's weights in the cache
_PROGRAMS_PER_MULTIPROCESSOR = 3  # which splitting aims at, so that some unpack while others wait for memory
_MIN_SPLIT_COLUMNS = 16  # for each row, and at least two tiles: fewer would not be worth the traffic of their sums
_MAX_SINGLE_ROWS = 4  # where Triton has no tensor cores, padding so few costs more than unpacking for each
_MAX_PLAIN_ROWS = 32  # and cuBLAS is faster for more than these, though it needs widened weights
_WIDENED_OUTPUTS = 8192  # at a time


class Tile(NamedTuple):
    rows: int
    outputs: int
    columns: int
    warps: int = 4
    stages: int = 3
    max_splits: int = 1


# Each list is by rows. All fit 99 KB of shared memory, and the second a T4's 64.
_TENSOR_CORE_TILES = [Tile(16, 64, 256, max_splits=8), Tile(64, 64, 128, max_splits=4), Tile(128, 128, 64, warps=8)]
_PLAIN_TILES = [Tile(1, 32, 256, stages=1, max_splits=8), Tile(16, 32, 64, stages=1, max_splits=8)]
_WIDENED_TILE = Tile(0, 32, 128)


class QuantizedProducts:
    """Chooses a tile for each product, from so few that all can be compiled when a layer is packed."""

    def __init__(self, card: Card, device: torch.device, dtype: torch.dtype) -> None:
        self._card = card
        self._dtype = dtype
        self._has_tensor_cores = card.has_triton_tensor_cores(dtype)
        self._tiles = _TENSOR_CORE_TILES if self._has_tensor_cores else _PLAIN_TILES
        self._compiled: set[tuple[object, ...]] = set()
        self._wanted_programs = _PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors
        # For each tile, how many of its splits have finished. Every launch leaves zeros, so no two may run at once.
        self._finished = torch.zeros(self._wanted_programs, dtype=torch.int32, device=device)

    def compile(self, layer: Linear) -> None:
        """Launch every kernel that the layer may get, so that no step has to wait for the compiler."""
        weight: PackedWeight = layer.weight
        if weight.kind in self._compiled:
            return
        self._compiled.add(weight.kind)
        x = weight.codes.new_zeros(1, layer.inputs, dtype=self._dtype)
        if weight.order is not None:
            x = in_order(x, weight.order)
        for tile in self._tiles:
            self._launch(x, layer, tile)
        if not self._has_tensor_cores:
            _widen(weight, 0, self._dtype)

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        """Compute `Kernels.multiply`."""
        if layer.weight.order is not None:
            x = in_order(x, layer.weight.order)
        if len(x) > _MAX_PLAIN_ROWS and not self._has_tensor_cores:
            return _multiply_widened(x, layer)
        return self._launch(x, layer, self._choose(len(x), layer.weight.outputs))

    def _choose(self, rows: int, outputs: int) -> Tile:
        """Return the smallest tile that holds the rows, unless it can neither fill the card nor be split."""
        if not self._has_tensor_cores and rows <= _MAX_SINGLE_ROWS:
            return self._tiles[0]
        tile = next((tile for tile in self._tiles if tile.rows >= rows), self._tiles[-1])
        if tile.max_splits == 1 and _tile_count(tile, rows, outputs) < self._card.multiprocessors:
            return self._tiles[-2]
        return tile

    def _launch(self, x: Tensor, layer: Linear, tile: Tile) -> Tensor:
        weight: PackedWeight = layer.weight
        rows = len(x)
        tiles = _tile_count(tile, rows, weight.outputs)
        worthwhile = weight.columns // max(2 * tile.columns, _MIN_SPLIT_COLUMNS * min(rows, tile.rows))
        splits = max(1, min(tile.max_splits, self._wanted_programs // tiles, worthwhile))
        split_steps = triton.cdiv(weight.columns, splits * tile.columns)
        splits = triton.cdiv(weight.columns, split_steps * tile.columns)
        out = x.new_empty(rows, weight.outputs)
        multiply_quantized[tiles, splits](
            out,
            x.new_empty((splits, rows, weight.outputs) if splits > 1 else 1, dtype=torch.float32),
            self._finished,
            x,
            x if layer.bias is None else layer.bias,
            int(layer.bias is not None),
            rows,
            split_steps,
            **weight.arguments(),
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_COLUMNS=tile.columns,
            MAX_SPLITS=tile.max_splits,
            BAND_TILES=_BAND_TILES,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out


def _tile_count(tile: Tile, rows: int, outputs: int) -> int:
    return -(-rows // tile.rows) * -(-outputs // tile.outputs)


def _multiply_widened(x: Tensor, layer: Linear) -> Tensor:
    out = x.new_empty(len(x), layer.weight.outputs)
    for start in range(0, layer.weight.outputs, _WIDENED_OUTPUTS):
        own = slice(start, start + _WIDENED_OUTPUTS)
        bias = None if layer.bias is None else layer.bias[own]
        out[:, own] = functional.linear(x, _widen(layer.weight, start, x.dtype), bias)
    return out


def _widen(weight: PackedWeight, start: int, dtype: torch.dtype) -> Tensor:
    tile = _WIDENED_TILE
    out = weight.codes.new_empty(min(_WIDENED_OUTPUTS, weight.outputs - start), weight.columns, dtype=dtype)
    widen[triton.cdiv(len(out), tile.outputs), triton.cdiv(weight.columns, tile.columns)](
        out, start // tile.outputs, **weight.arguments(), BLOCK_OUTPUTS=tile.outputs, BLOCK_COLUMNS=tile.columns
    )
    return out


@triton.jit(do_not_specialize=["has_bias", "rows", "split_steps"], do_not_specialize_on_alignment=["bias"])
def multiply_quantized(
    out: tl.tensor,  # [rows, outputs]
    parts: tl.tensor,  # [splits, rows, outputs], float32, if there are several
    finished: tl.tensor,  # [at least tiles], if there are several splits
    x: tl.tensor,  # [rows, columns]
    bias: tl.tensor,  # [outputs], if `has_bias`, which is no constant so that there are half as many kernels
    has_bias: tl.tensor,
    rows: tl.tensor,
    split_steps: tl.tensor,  # each of BLOCK_COLUMNS
    codes: tl.tensor,
    groups: tl.tensor,
    output_scales: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BAND_TILES: tl.constexpr,
) -> None:
    """Compute one split of one tile of the result, transposed, in each program."""
    band_programs = BAND_TILES * tl.cdiv(outputs, BLOCK_OUTPUTS)
    first_tile = tl.program_id(0) // band_programs * BAND_TILES
    band_tiles = tl.minimum(BAND_TILES, tl.cdiv(rows, BLOCK_ROWS) - first_tile)
    in_band = tl.program_id(0) % band_programs
    row = (first_tile + in_band % band_tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first_output = in_band // band_tiles * BLOCK_OUTPUTS
    is_row = row < rows

    matrix = tl.zeros([], tl.int64)
    first_step = tl.program_id(1) * split_steps
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for step in range(first_step, tl.minimum(first_step + split_steps, tl.cdiv(columns, BLOCK_COLUMNS))):
        first = step * BLOCK_COLUMNS
        column = first + tl.arange(0, BLOCK_COLUMNS)
        part = tl.load(x + row[None, :] * columns + column[:, None], is_row[None, :] & (column < columns)[:, None], 0.0)
        sums = add_product(sums, part, codes, groups, matrix, first_output, first, outputs, columns, FORMAT, GROUP_SIZE)

    output = first_output + tl.arange(0, BLOCK_OUTPUTS)
    is_output = output < outputs
    place = row[None, :] * outputs + output[:, None]
    exists = is_row[None, :] & is_output[:, None]
    sums *= tl.load(output_scales + output, is_output, 0.0)[:, None]
    sums += tl.load(bias + output, is_output & (has_bias != 0) & (tl.program_id(1) == 0), 0.0)[:, None]
    if MAX_SPLITS > 1 and tl.num_programs(1) > 1:
        _join_splits(out + place, parts + place, finished + tl.program_id(0), sums, exists, rows * outputs, MAX_SPLITS)
    else:
        tl.store(out + place, sums, exists)


@triton.jit
def _join_splits(
    out: tl.tensor,
    parts: tl.tensor,
    finished: tl.tensor,
    sums: tl.tensor,
    exists: tl.tensor,
    stride: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> None:
    splits = tl.num_programs(1)
    tl.store(parts + tl.program_id(1) * stride, sums, exists)
    tl.debug_barrier()  # one thread counts for all, so all must have stored
    if tl.atomic_add(finished, 1, sem="acq_rel") == splits - 1:
        total = tl.zeros_like(sums)
        for split in tl.static_range(MAX_SPLITS):
            total += tl.load(parts + split * stride, exists & (split < splits), 0.0, cache_modifier=".cg")
        tl.store(out, total, exists)
        tl.store(finished, 0)


@triton.jit(do_not_specialize=["first_block"])
def widen(
    out: tl.tensor,  # [some outputs, columns]
    first_block: tl.tensor,  # of BLOCK_OUTPUTS
    codes: tl.tensor,
    groups: tl.tensor,
    output_scales: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Store a tile of the weight with all its scales, since cuBLAS's sums of mere codes could overflow float16."""
    first_output = (first_block + tl.program_id(0)) * BLOCK_OUTPUTS
    first = tl.program_id(1) * BLOCK_COLUMNS
    matrix = tl.zeros([], tl.int64)
    weights = load_tile(
        codes,
        groups,
        matrix,
        first_output,
        first,
        outputs,
        columns,
        FORMAT,
        GROUP_SIZE,
        BLOCK_OUTPUTS,
        BLOCK_COLUMNS,
        out.dtype.element_ty,
    )
    output = first_output + tl.arange(0, BLOCK_OUTPUTS)
    column = first + tl.arange(0, BLOCK_COLUMNS)
    scaled = weights * tl.load(output_scales + output, output < outputs, 0.0)[:, None]
    row = (output - first_block * BLOCK_OUTPUTS).to(tl.int64)
    tl.store(
        out + row[:, None] * columns + column[None, :],
        scaled,
        (output < outputs)[:, None] & (column < columns)[None, :],
    )
