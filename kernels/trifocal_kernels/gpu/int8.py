"""The product with int8 weights, for any number of rows. The weights are widened in registers, a tile at a time.

Only `load_weights` and the scale after the loop know the format. One with a scale for each group of inputs applies it
in `load_weights`, and can keep the tiles, the order of the programs and the loop.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.gpu.card import Card
from trifocal_kernels.operands import Linear

_BAND_TILES = 8  # tiles of rows that go over the outputs together, and find each other's weights in the cache
_MAX_PLAIN_ROWS = 32  # where Triton has no tensor cores, cuBLAS is faster for more, though it needs widened weights
_WIDENED_OUTPUTS = 8192  # at a time


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 3


# Each list is by rows, and then by outputs. All fit 99 KB of shared memory, and the second a T4's 64.
_TENSOR_CORE_TILES = [
    Tile(16, 16, 256),
    Tile(16, 64, 256),
    Tile(64, 32, 128),
    Tile(64, 64, 128),
    Tile(128, 128, 64, warps=8),
]
_PLAIN_TILES = [Tile(16, 16, 64, stages=1), Tile(16, 64, 32, stages=1)]


class Int8Products:
    """Chooses a tile for each product, from so few that all can be compiled when a layer is packed."""

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self._card = card
        self._dtype = dtype
        self._has_tensor_cores = card.has_triton_tensor_cores(dtype)
        self._tiles = _TENSOR_CORE_TILES if self._has_tensor_cores else _PLAIN_TILES
        self._compiled: set[tuple[torch.Size, bool]] = set()

    def compile(self, layer: Linear) -> None:
        """Launch every tile that the layer may get, so that no step has to wait for the compiler."""
        kind = layer.weight.shape, layer.bias is None
        if kind in self._compiled:
            return
        self._compiled.add(kind)
        x = torch.zeros(1, layer.inputs, dtype=self._dtype, device=layer.weight.codes.device)
        outputs = layer.weight.shape[0]
        # Once the rows alone give each multiprocessor a program, more of them change nothing.
        row_counts = range(1, self._tiles[-1].rows * self._card.multiprocessors, self._tiles[0].rows)
        for tile in sorted({self._choose(rows, outputs) for rows in row_counts}):
            _launch(x, layer, tile)

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        if len(x) > _MAX_PLAIN_ROWS and not self._has_tensor_cores:
            return _multiply_widened(x, layer)
        return _launch(x, layer, self._choose(len(x), layer.weight.shape[0]))

    def _choose(self, rows: int, outputs: int) -> Tile:
        """Return the largest tile that is not mostly padding, and that gives every multiprocessor a program."""
        tile_rows = next((tile.rows for tile in self._tiles if tile.rows >= rows), self._tiles[-1].rows)
        least_rows = min(tile_rows, 64)  # with fewer, the weights would be read too often
        candidates = [tile for tile in self._tiles if least_rows <= tile.rows <= tile_rows]
        for tile in reversed(candidates):
            if _programs(tile, rows, outputs) >= self._card.multiprocessors:
                return tile
        return candidates[0]


def _multiply_widened(x: Tensor, layer: Linear) -> Tensor:
    out = x.new_empty(len(x), layer.weight.shape[0])
    for start in range(0, layer.weight.shape[0], _WIDENED_OUTPUTS):
        outputs = slice(start, start + _WIDENED_OUTPUTS)
        weight = layer.weight.codes[outputs] * layer.weight.scales[outputs]  # first, or sums could overflow float16
        out[:, outputs] = functional.linear(x, weight, None if layer.bias is None else layer.bias[outputs])
    return out


def _programs(tile: Tile, rows: int, outputs: int) -> int:
    return -(-rows // tile.rows) * -(-outputs // tile.outputs)


def _launch(x: Tensor, layer: Linear, tile: Tile) -> Tensor:
    outputs, inputs = layer.weight.shape
    out = x.new_empty(len(x), outputs)
    multiply_int8[(_programs(tile, len(x), outputs),)](
        out,
        x,
        layer.weight.codes,
        layer.weight.scales,
        layer.bias,
        len(x),
        outputs,
        inputs,
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK_INPUTS=tile.inputs,
        BAND_TILES=_BAND_TILES,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scale", "bias"])
def multiply_int8(
    out: tl.tensor,  # [rows, outputs]
    x: tl.tensor,  # [rows, inputs]
    codes: tl.tensor,  # [outputs, inputs], int8
    scale: tl.tensor,  # [outputs]
    bias: tl.tensor,  # [outputs], or None
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BAND_TILES: tl.constexpr,
) -> None:
    """Compute one tile of the result in each program.

    It is computed transposed, with the weights on the left, since Hopper takes only that operand from registers.
    """
    band_programs = BAND_TILES * tl.cdiv(outputs, BLOCK_OUTPUTS)
    first_tile = tl.program_id(0) // band_programs * BAND_TILES
    band_tiles = tl.minimum(BAND_TILES, tl.cdiv(rows, BLOCK_ROWS) - first_tile)
    in_band = tl.program_id(0) % band_programs
    row = (first_tile + in_band % band_tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = (in_band // band_tiles).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_row = row < rows
    is_output = output < outputs

    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for first in range(0, inputs, BLOCK_INPUTS):
        column = first + tl.arange(0, BLOCK_INPUTS)
        part = tl.load(x + row[None, :] * inputs + column[:, None], is_row[None, :] & (column < inputs)[:, None], 0.0)
        weights = load_weights(codes, output, column, outputs, inputs, part.dtype)
        sums = tl.dot(weights, part, sums, input_precision="ieee")
    sums *= tl.load(scale + output, is_output, 0.0)[:, None]
    if bias is not None:
        sums += tl.load(bias + output, is_output, 0.0)[:, None]
    tl.store(out + row[None, :] * outputs + output[:, None], sums, is_row[None, :] & is_output[:, None])


@triton.jit
def load_weights(
    codes: tl.tensor, output: tl.tensor, column: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return a tile of the weight, [output, column], with zeros beyond its edges."""
    exists = (output < outputs)[:, None] & (column < inputs)[None, :]
    return tl.load(codes + output[:, None] * inputs + column[None, :], exists, 0).to(DTYPE)
