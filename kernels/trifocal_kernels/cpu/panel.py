"""The one inner loop of every product: a few float32 rows times a panel of PANEL columns.

A panel is [depth, PANEL] in any of the three dtypes. Each output is one chain of multiply-adds in
the order of depth, so it does not depend on how many rows are multiplied at once.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import (
    BFLOAT16,
    FLOAT16,
    FLOATS,
    I32,
    I64,
    WORDS,
    Pointer,
    at,
    call,
    multiply_add,
    spread,
)
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS, VECTORS

_UNROLL = 4
_CACHE_LINE = 64


@register_jitable
def stored_column(column: Any, is_bfloat16: bool) -> Any:
    """Where a column lies in its panel's row.

    Columns `c` and `c + LANES` of bfloat16 share a 32-bit word, so that one shift and one mask widen two vectors.
    """
    if is_bfloat16:
        return column // (2 * LANES) * (2 * LANES) + column % LANES * 2 + column // LANES % 2
    return column


def _widen(builder: Any, dtype: Any, row: Any) -> list[Any]:
    """A panel's row as VECTORS float32 vectors."""

    def read(index: int, kind: Any) -> Any:
        return builder.load(builder.gep(row, [I64(index * LANES)]), align=2, typ=kind)

    if dtype == FLOAT16:
        return [builder.fpext(read(index, ir.VectorType(ir.HalfType(), LANES)), FLOATS) for index in range(VECTORS)]
    if dtype != BFLOAT16:
        return [read(index, FLOATS) for index in range(VECTORS)]
    halves = []
    for index in range(0, VECTORS, 2):
        pair = read(index, WORDS)
        halves += [builder.shl(pair, WORDS([16] * LANES)), builder.and_(pair, WORDS([-0x10000] * LANES))]
    return [builder.bitcast(half, FLOATS) for half in halves]


def _emit_tile(builder: Any, dtype: Any, rows: int, args: Any) -> None:
    out, out_stride, x, x_stride, panel, depth, accumulate, ahead = args

    def row_of(base: Any, stride: Any, row: int) -> Any:
        return builder.gep(base, [builder.mul(stride, I64(row))])

    inputs = [row_of(x, x_stride, row) for row in range(rows)]
    outputs = [
        builder.bitcast(builder.gep(row_of(out, out_stride, row), [I64(index * LANES)]), FLOATS.as_pointer())
        for row in range(rows)
        for index in range(VECTORS)
    ]
    sums = [cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in outputs]
    with builder.if_then(accumulate):
        for output, total in zip(outputs, sums, strict=True):
            builder.store(builder.load(output, align=4), total)

    def step(k: Any) -> None:
        columns = _widen(builder, dtype, builder.gep(panel, [builder.mul(k, I64(PANEL))]))
        for row, source in enumerate(inputs):
            value = spread(builder, builder.load(builder.gep(source, [k])))
            for column, total in zip(columns, sums[row * VECTORS :], strict=False):
                builder.store(multiply_add(builder, value, column, builder.load(total)), total)

    unrolled = builder.and_(depth, I64(-_UNROLL))
    with cgutils.for_range_slice(builder, I64(0), unrolled, I64(_UNROLL)) as (k, _):
        upcoming = builder.gep(ahead, [builder.mul(k, I64(PANEL))])
        for offset in range(0, _UNROLL * PANEL, _CACHE_LINE * 8 // dtype.bitwidth):
            line = builder.bitcast(builder.gep(upcoming, [I64(offset)]), cgutils.voidptr_t)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
        for offset in range(_UNROLL):
            step(builder.add(k, I64(offset)))
    with cgutils.for_range_slice(builder, unrolled, depth, I64(1)) as (k, _):
        step(k)

    for output, total in zip(outputs, sums, strict=True):
        builder.store(builder.load(total), output, align=4)


@intrinsic
def _tile(_: Any, rows: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        for count in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))):
                _emit_tile(builder, operands[4].dtype, count, values)

    return types.void(types.int64, operands), emit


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
    """`out[:rows, :PANEL] = x[:rows, :depth] @ panel`, or `+=`. Prefetches a panel's worth of memory from `ahead`."""
    tiles = (rows + ROWS - 1) // ROWS
    while rows > 0:
        count = ROWS if rows >= 2 * ROWS else (rows + tiles - 1) // tiles  # a tile of one or two rows is slow
        _tile(count, (out, out_stride, x, x_stride, panel, depth, accumulate, ahead))
        out, x = at(out, count * out_stride), at(x, count * x_stride)
        rows, tiles, ahead = rows - count, tiles - 1, panel
