"""The one inner loop of every product: a few rows times a panel of PANEL columns.

A panel is [depth, PANEL] in any of the three dtypes, or holds pairs of integers (see `fixed_point.py`). Each output
is one chain of multiply-adds in the order of depth, so it does not depend on how many rows are multiplied at once.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from trifocal_kernels.cpu.fixed_point import SHORTS, add_short_products
from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import (
    BFLOAT16,
    FLOAT16,
    FLOATS,
    I64,
    PAIRS,
    WORDS,
    Pointer,
    at,
    broadcast,
    bytes_after,
    emit_prefetch,
    has_dtype,
    multiply_add,
)
from trifocal_kernels.cpu.target import IS_AMD, LANES, PANEL, ROWS, VECTORS

_UNROLL = 4
_CACHE_LINE = 64
# Bytes ahead of the weight being read, for few rows. On AMD's processors, more would hinder their own prefetching.
_PREFETCH_NEAR = 256 if IS_AMD else 1024
_PREFETCH_FAR = 4096  # and for many
_DEEPEST_PREFETCHED = 1024  # of a panel, if two whole ones are to wait in the second-level cache
_FULL_PACE = 256  # at which a tile prefetches as much of each run as it reads of its panel
_FETCHING_TILES = 4  # of a panel, which is time enough for memory. Later ones spend no instructions on it.
_FEW_ROWS = (ROWS - 1) // 2  # so few leave registers for a second panel


class _TileOperands(NamedTuple):
    """What one register tile works on. Strides and distances count elements."""

    out: Pointer
    out_stride: int
    x: Pointer
    x_stride: int
    panel: Pointer
    depth: int
    accumulate: bool
    # Two runs of memory to prefetch.
    ahead: Pointer
    also_ahead: Pointer
    pace: int  # in parts of _FULL_PACE
    apart: int  # from one panel to the next, whose outputs stand side by side


@register_jitable
def stored_column(column: Any, is_bfloat16: bool) -> Any:
    """Return where a column lies in its panel's row.

    Columns `c` and `c + LANES` of bfloat16 share a 32-bit word, so that one shift and one mask widen two vectors.
    """
    if is_bfloat16:
        return column // (2 * LANES) * (2 * LANES) + column % LANES * 2 + column // LANES % 2
    return column


def _widen(builder: Any, dtype: Any, row: Any) -> list[Any]:
    """Emit code that loads a panel's row as VECTORS vectors."""

    def read(index: int, kind: Any) -> Any:
        return builder.load(builder.gep(row, [I64(index * LANES)]), align=1, typ=kind)

    if dtype == FLOAT16:
        return [builder.fpext(read(index, ir.VectorType(ir.HalfType(), LANES)), FLOATS) for index in range(VECTORS)]
    if dtype == types.int8:
        byte_pairs = ir.VectorType(ir.IntType(8), 2 * LANES)
        return [builder.sext(read(2 * index, byte_pairs), SHORTS) for index in range(VECTORS)]
    if dtype == PAIRS:
        return [read(index, SHORTS) for index in range(VECTORS)]
    if dtype == BFLOAT16:
        vectors = []
        for index in range(0, VECTORS, 2):
            words = read(index, WORDS)
            low = builder.shl(words, WORDS([16] * LANES))
            high = builder.and_(words, WORDS([-0x10000] * LANES))
            vectors += [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]
        return vectors
    return [read(index, FLOATS) for index in range(VECTORS)]


def _emit_tile(builder: Any, dtype: Any, rows: int, panels: int, operands: _TileOperands, prefetches: bool) -> None:
    """Emit the product of `rows` rows with `panels` panels, whose sums stay in registers."""
    out, out_stride, x, x_stride, panel, depth, accumulate, ahead, also_ahead, pace, apart = operands
    is_fixed_point = dtype in (PAIRS, types.int8)
    add_products = add_short_products if is_fixed_point else multiply_add
    kind = WORDS if is_fixed_point else FLOATS
    width = 2 * PANEL if dtype == types.int8 else PANEL  # of a panel's row

    def row_of(base: Any, stride: Any, row: int) -> Any:
        return builder.gep(base, [builder.mul(stride, I64(row))])

    def in_each_panel(base: Any, k: Any) -> list[Any]:
        return [builder.gep(row_of(base, apart, number), [builder.mul(k, I64(width))]) for number in range(panels)]

    inputs = [row_of(x, x_stride, row) for row in range(rows)]
    outputs = [
        builder.bitcast(builder.gep(row_of(out, out_stride, row), [I64(index * LANES)]), FLOATS.as_pointer())
        for row in range(rows)
        for index in range(panels * VECTORS)
    ]
    sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in outputs]
    with builder.if_then(accumulate):
        for output, total in zip(outputs, sums, strict=True):
            builder.store(builder.load(output, align=4, typ=kind), total)

    def step(k: Any) -> None:
        columns = [column for line in in_each_panel(panel, k) for column in _widen(builder, dtype, line)]
        for row, source in enumerate(inputs):
            value = broadcast(builder, builder.load(builder.gep(source, [k])))
            for column, total in zip(columns, sums[row * len(columns) :], strict=False):
                builder.store(add_products(builder, value, column, builder.load(total)), total)

    def prefetch(k: Any) -> None:
        moved = builder.udiv(builder.mul(builder.mul(k, I64(width)), pace), I64(_FULL_PACE))
        for run in builder.gep(ahead, [moved]), builder.gep(also_ahead, [moved]):
            for offset in range(0, _UNROLL * width * panels // 2, _CACHE_LINE * 8 // dtype.bitwidth):
                emit_prefetch(builder, builder.gep(run, [I64(offset)]), level=1 if panels > 1 else 2)

    unrolled = builder.and_(depth, I64(-_UNROLL))
    with cgutils.for_range_slice(builder, I64(0), unrolled, I64(_UNROLL)) as (k, _):
        if prefetches:
            prefetch(k)
        for offset in range(_UNROLL):
            step(builder.add(k, I64(offset)))
    with cgutils.for_range_slice(builder, unrolled, depth, I64(1)) as (k, _):
        step(k)

    for output, total in zip(outputs, sums, strict=True):
        result = builder.load(total)
        builder.store(builder.sitofp(result, FLOATS) if is_fixed_point else result, output, align=4)


def _tile_of(row_counts: range, panels: int, prefetches: bool = True) -> Any:
    """Define an intrinsic that has a tile for each of these numbers of rows."""

    @intrinsic
    def tile(_: Any, rows: Any, operands: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            row_count, packed = args
            values = _TileOperands(*cgutils.unpack_tuple(builder, packed))
            dtype = _TileOperands(*operands).panel.dtype
            for count in row_counts:
                with builder.if_then(builder.icmp_signed("==", row_count, I64(count))):
                    _emit_tile(builder, dtype, count, panels, values, prefetches)

        return types.void(types.int64, operands), emit

    return tile


_fetching_tile = _tile_of(range(1, ROWS + 1), panels=1)
_plain_tile = _tile_of(range(ROWS, ROWS + 1), panels=1, prefetches=False)
_wide_tile = _tile_of(range(1, _FEW_ROWS + 1), panels=2)


@routine
def _multiply_rows(rows: int, operands: _TileOperands, fetching_tiles: int, share: int) -> None:
    """Multiply tile after tile by one panel. Each of the first few prefetches `share` more of both runs."""
    out, out_stride, x, x_stride, panel, depth, accumulate, ahead, also_ahead, pace, apart = operands
    tiles = (rows + ROWS - 1) // ROWS
    for tile in range(tiles):
        count = rows_of_tile(rows, tiles - tile)
        own = _TileOperands(out, out_stride, x, x_stride, panel, depth, accumulate, ahead, also_ahead, pace, apart)
        if tile >= fetching_tiles and count == ROWS:
            _plain_tile(count, own)
        else:
            _fetching_tile(count, own)
        if tile + 1 < fetching_tiles:
            ahead = at(ahead, share)
            also_ahead = at(also_ahead, share)
        out = at(out, count * out_stride)
        x = at(x, count * x_stride)
        rows -= count


def multiply_panels(rows: int, out: Pointer, x: Pointer, panels: Any, strip: int, depth: int) -> None:
    """Set `out[:rows, :2 * PANEL] = x[:rows, :depth] @ panels[:, strip]`. panels: [2, strips, depth, a panel's row]."""
    multiply_two(rows, out, x, at(panels, strip * depth * panels.shape[3]), depth, panels.size // 2)


@routine
def multiply_two(rows: int, out: Pointer, x: Pointer, panels: Pointer, depth: int, apart: int) -> None:
    """Set `out[:rows, :2 * PANEL] = x[:rows, :depth] @ panels`, for weights that are read from memory in their order.

    The second panel begins `apart` elements after the first.
    """
    if rows <= _FEW_ROWS:  # one panel would give too few chains, and each multiply-add would wait for the last
        operands = _TileOperands(
            out=out,
            out_stride=2 * PANEL,
            x=x,
            x_stride=depth,
            panel=panels,
            depth=depth,
            accumulate=False,
            ahead=bytes_after(panels, _PREFETCH_NEAR),
            also_ahead=bytes_after(at(panels, apart), _PREFETCH_NEAR),
            pace=_FULL_PACE,
            apart=apart,
        )
        _wide_tile(rows, operands)
    elif depth <= _DEEPEST_PREFETCHED:
        _multiply_two_while_fetching(rows, out, x, panels, depth, apart)
    else:
        for half in range(2):
            panel = at(panels, half * apart)
            ahead = bytes_after(panel, _PREFETCH_FAR)
            multiply(rows, at(out, half * PANEL), 2 * PANEL, x, depth, panel, depth, accumulate=False, ahead=ahead)


@routine
def _multiply_two_while_fetching(rows: int, out: Pointer, x: Pointer, panels: Pointer, depth: int, apart: int) -> None:
    """Let the tiles share the prefetching of the next two panels, so that memory never waits for the arithmetic."""
    panel_size = depth * _width(panels)
    tiles = min(_FETCHING_TILES, (rows + ROWS - 1) // ROWS)
    for half in range(2):
        ahead = at(panels, panel_size + half * panel_size // 2)
        operands = _TileOperands(
            out=at(out, half * PANEL),
            out_stride=2 * PANEL,
            x=x,
            x_stride=depth,
            panel=at(panels, half * apart),
            depth=depth,
            accumulate=False,
            ahead=ahead,
            also_ahead=at(ahead, apart),
            pace=(_FULL_PACE + 2 * tiles - 1) // (2 * tiles),
            apart=0,
        )
        _multiply_rows(rows, operands, tiles, panel_size // (2 * tiles))


@routine
def multiply(
    rows: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    depth: int,
    accumulate: bool,
    ahead: Pointer,
) -> None:
    """Set `out[:rows, :PANEL] = x[:rows, :depth] @ panel`, or add to it. Prefetches a panel's worth from `ahead`."""
    also = at(ahead, _UNROLL // 2 * _width(panel))  # so that the two runs take turns through one
    operands = _TileOperands(out, out_stride, x, x_stride, panel, depth, accumulate, ahead, also, _FULL_PACE, apart=0)
    _multiply_rows(rows, operands, np.int64(1), np.int64(0))


@routine
def rows_of_tile(rows_left: int, tiles_left: int) -> int:
    """Return how many rows the next tile takes. The last two share theirs evenly, since one of few rows is slow."""
    return ROWS if rows_left >= 2 * ROWS else (rows_left + tiles_left - 1) // tiles_left


@routine
def _width(panel: Pointer) -> int:
    """Return the elements in a row of a panel."""
    return 2 * PANEL if has_dtype(panel, types.int8) else PANEL
