"""The inner loop for weights in groups: 4 bits, int8 with groups or zeros, and FP8. `grouped_packing.py` packs them.

A panel is a series of groups. A group is a header, with a word for each column, and then its codes, step by step. A
step takes one word of a prepared row: a pair of int16 values, or a float beside FP8 and in a model of float32. A
header's word is a float32 scale, and with integer codes its lowest byte is the zero.

An output is the sum of its groups, in their order, each times its scale. A group's sum is exact in int32, or of floats
one chain of multiply-adds. Few rows unpack the codes in registers, and many share a chunk that is unpacked into the
first-level cache. Both have the same operands in the same order, so they give the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trifocal_kernels.cpu.fixed_point import SHORTS, add_short_products
from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.panel import rows_of_tile
from trifocal_kernels.cpu.simd import (
    FLOATS,
    FP8,
    GROUPED_INT8,
    GROUPED_INT8_AS_FLOATS,
    I16,
    I64,
    INT4,
    INT4_AS_FLOATS,
    WORDS,
    Pointer,
    at,
    broadcast,
    bytes_after,
    emit_prefetch,
    multiply_add,
    splat,
    store,
    typed_intrinsic,
)
from trifocal_kernels.cpu.target import LANES, PANEL, ROWS, VECTORS
from trifocal_kernels.cpu.team import ceil_div

LARGEST_GROUP = 256  # columns. No more products of an int16 with a code less its zero are sure to fit in int32.
FP8_UNIT = 256.0  # FP8 codes are read as float16, whose exponent has a larger bias

_I8 = ir.IntType(8)
_LINE = 4 * PANEL  # bytes in a header, and in a step that has been unpacked
_UNROLL = 4  # steps
_CACHE_LINE = 64
_PREFETCH = 1024  # bytes ahead of the codes being read
_FEW_ROWS = ROWS - 2  # so few leave registers for unpacking
_CHUNK_LINES = LARGEST_GROUP + 16


def _load(builder: Any, start: Any, offset: int, kind: Any) -> Any:
    return builder.load(builder.gep(start, [I64(offset)], source_etype=_I8), align=1, typ=kind)


def _store(builder: Any, start: Any, offset: int, value: Any) -> None:
    address = builder.gep(start, [I64(offset)], source_etype=_I8)
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def _shorts(value: int) -> Any:
    return SHORTS([value] * 2 * LANES)


# Each emits code that reads one vector of one of the _UNROLL steps at `codes`.


def _read_int4(builder: Any, codes: Any, step: int, vector: int) -> Any:
    """A column's word has four pairs: the first codes in its low half, and the second ones in its high half."""
    halves = _load(builder, codes, 4 * LANES * vector, SHORTS)
    return builder.and_(builder.lshr(halves, _shorts(4 * step)), _shorts(15))


def _read_int8(builder: Any, codes: Any, step: int, vector: int) -> Any:
    return builder.sext(
        _load(builder, codes, 2 * (PANEL * step + LANES * vector), ir.VectorType(_I8, 2 * LANES)), SHORTS
    )


def _read_single_int4(builder: Any, codes: Any, step: int, vector: int) -> Any:
    """A column has four codes in 16 bits."""
    words = builder.zext(_load(builder, codes, 2 * LANES * vector, ir.VectorType(I16, LANES)), WORDS)
    return builder.and_(builder.lshr(words, WORDS([4 * step] * LANES)), WORDS([15] * LANES))


def _read_single_int8(builder: Any, codes: Any, step: int, vector: int) -> Any:
    return builder.sext(_load(builder, codes, PANEL * step + LANES * vector, ir.VectorType(_I8, LANES)), WORDS)


def _read_fp8(builder: Any, codes: Any, step: int, vector: int) -> Any:
    """Move the bits to their places in a float16, which keeps subnormal codes too. Two vectors share that work."""
    pair = _load(builder, codes, PANEL * step + LANES * (vector - vector % 2), ir.VectorType(_I8, 2 * LANES))
    bits = builder.and_(builder.shl(builder.sext(pair, SHORTS), _shorts(7)), _shorts(~0x4000))
    first = vector % 2 * LANES
    own = builder.shuffle_vector(bits, bits, WORDS(list(range(first, first + LANES))))
    return builder.fpext(builder.bitcast(own, ir.VectorType(ir.HalfType(), LANES)), FLOATS)


def _read_unpacked(builder: Any, codes: Any, step: int, vector: int) -> Any:
    return _load(builder, codes, _LINE * step + 4 * LANES * vector, FLOATS)


class _Format(NamedTuple):
    read: Callable[..., Any]
    step_bytes: int
    is_integer: bool  # in its products
    has_zeros: bool  # that are still to be subtracted

    def unpacked(self) -> "_Format":
        return _Format(_read_unpacked, _LINE, self.is_integer, has_zeros=False)


_FORMATS = {
    INT4: _Format(_read_int4, PANEL, is_integer=True, has_zeros=True),
    GROUPED_INT8: _Format(_read_int8, 2 * PANEL, is_integer=True, has_zeros=True),
    FP8: _Format(_read_fp8, PANEL, is_integer=False, has_zeros=False),
    INT4_AS_FLOATS: _Format(_read_single_int4, PANEL // 2, is_integer=False, has_zeros=True),
    GROUPED_INT8_AS_FLOATS: _Format(_read_single_int8, PANEL, is_integer=False, has_zeros=True),
}


class _GroupReader:
    """Emits code that reads one group of one panel."""

    def __init__(self, builder: Any, format: _Format, panel: Any, group: Any, steps: Any) -> None:
        self._builder = builder
        self._format = format
        group_bytes = builder.add(I64(_LINE), builder.mul(steps, I64(format.step_bytes)))
        self.header = builder.gep(panel, [builder.mul(group, group_bytes)], source_etype=_I8)
        read_zeros = self._zero_pairs if format.is_integer else self._single_zeros
        self._zeros = [read_zeros(vector) for vector in range(VECTORS)] if format.has_zeros else []

    def header_words(self, vector: int) -> Any:
        return _load(self._builder, self.header, 4 * LANES * vector, WORDS)

    def scales(self, vector: int) -> Any:
        words = self.header_words(vector)
        if self._format.has_zeros:
            words = self._builder.and_(words, WORDS([~0xFF] * LANES))
        return self._builder.bitcast(words, FLOATS)

    def codes(self, first_step: Any) -> Any:
        offset = self._builder.add(I64(_LINE), self._builder.mul(first_step, I64(self._format.step_bytes)))
        return self._builder.gep(self.header, [offset], source_etype=_I8)

    def weights(self, codes: Any, step: int, vector: int) -> Any:
        """Return codes less their zeros."""
        weights = self._format.read(self._builder, codes, step, vector)
        if self._format.has_zeros:
            weights = self._builder.sub(weights, self._zeros[vector])
            return weights if self._format.is_integer else self._builder.sitofp(weights, FLOATS)
        return self._builder.bitcast(weights, SHORTS) if self._format.is_integer else weights

    def _single_zeros(self, vector: int) -> Any:
        builder = self._builder
        return builder.ashr(builder.shl(self.header_words(vector), WORDS([24] * LANES)), WORDS([24] * LANES))

    def _zero_pairs(self, vector: int) -> Any:
        builder = self._builder
        halves = builder.bitcast(self.header_words(vector), SHORTS)
        low_twice = ir.VectorType(WORDS.element, 2 * LANES)([lane & ~1 for lane in range(2 * LANES)])
        low = builder.shuffle_vector(halves, halves, low_twice)
        return builder.ashr(builder.shl(low, _shorts(8)), _shorts(8))


class _TileOperands(NamedTuple):
    """What one register tile works on."""

    out: Pointer  # [rows, 2 * PANEL], which is added to
    x: Pointer
    x_stride: int
    panel: Pointer
    groups: int
    steps: int  # in a group
    apart: int  # bytes from one panel to the next, whose outputs stand side by side
    # For a tile of an unpacked chunk: what to prefetch, and how many bytes in each _UNROLL steps.
    ahead: Pointer
    pace: int


def _emit_prefetch_ahead(builder: Any, start: Any, size: int) -> None:
    for offset in range(0, size, _CACHE_LINE):
        emit_prefetch(builder, builder.gep(start, [I64(_PREFETCH + offset)], source_etype=_I8), level=1)


def _emit_tile(builder: Any, format: _Format, rows: int, panels: int, operands: _TileOperands) -> None:
    """Emit the product of `rows` rows with some groups of `panels` panels. A group's sums stay in registers."""
    out, x, x_stride, first_panel, groups, steps, apart, ahead, pace = operands
    is_unpacked = format.read is _read_unpacked
    add_products = add_short_products if format.is_integer else multiply_add
    kind = WORDS if format.is_integer else FLOATS
    starts = [builder.gep(first_panel, [builder.mul(apart, I64(index))], source_etype=_I8) for index in range(panels)]
    columns = [(panel, vector) for panel in range(panels) for vector in range(VECTORS)]
    sums = {(row, column): cgutils.alloca_once(builder, kind) for row in range(rows) for column in columns}
    next_ahead = cgutils.alloca_once_value(builder, ahead)

    def prefetch_at_pace() -> None:
        address = builder.load(next_ahead)
        emit_prefetch(builder, address, level=2)
        builder.store(builder.bitcast(builder.gep(address, [pace], source_etype=_I8), address.type), next_ahead)

    def multiply_steps(readers: list[_GroupReader], inputs: list[Any], first_step: Any) -> None:
        codes = [reader.codes(first_step) for reader in readers]
        if is_unpacked:
            prefetch_at_pace()
        else:
            for start in codes:
                _emit_prefetch_ahead(builder, start, _UNROLL * format.step_bytes)
        for step in range(_UNROLL):
            weights = [readers[panel].weights(codes[panel], step, vector) for panel, vector in columns]
            for row, source in enumerate(inputs):
                value = broadcast(builder, builder.load(builder.gep(source, [builder.add(first_step, I64(step))])))
                for column, weight in zip(columns, weights, strict=True):
                    total = sums[row, column]
                    builder.store(add_products(builder, value, weight, builder.load(total)), total)

    with cgutils.for_range(builder, groups) as loop:
        readers = [_GroupReader(builder, format, start, loop.index, steps) for start in starts]
        if not is_unpacked:
            for reader in readers:
                _emit_prefetch_ahead(builder, reader.header, _LINE)
        group_x = builder.gep(x, [builder.mul(loop.index, steps)])
        inputs = [builder.gep(group_x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
        for total in sums.values():
            builder.store(kind(None), total)
        with cgutils.for_range_slice(builder, I64(0), steps, I64(_UNROLL)) as (first_step, _):
            multiply_steps(readers, inputs, first_step)
        for (row, (panel, vector)), total in sums.items():
            value = builder.sitofp(builder.load(total), FLOATS) if format.is_integer else builder.load(total)
            offset = 4 * ((2 * row + panel) * PANEL + vector * LANES)
            so_far = _load(builder, out, offset, FLOATS)
            _store(builder, out, offset, multiply_add(builder, value, readers[panel].scales(vector), so_far))


def _tile_of(row_counts: range, panels: int, is_unpacked: bool) -> Any:
    """Define an intrinsic that has a tile for each of these numbers of rows."""

    @typed_intrinsic
    def tile(_: Any, rows: Any, operands: Any) -> Any:
        format = _FORMATS[_TileOperands(*operands).panel.dtype]

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            row_count, packed = args
            values = _TileOperands(*cgutils.unpack_tuple(builder, packed))
            for count in row_counts:
                with builder.if_then(builder.icmp_signed("==", row_count, I64(count))):
                    _emit_tile(builder, format.unpacked() if is_unpacked else format, count, panels, values)

        return types.void(types.int64, operands), emit

    return tile


_wide_tile = _tile_of(range(1, 2), panels=2, is_unpacked=False)
_unpacking_tile = _tile_of(range(2, _FEW_ROWS + 1), panels=1, is_unpacked=False)
_chunk_tile = _tile_of(range((ROWS + 1) // 2, ROWS + 1), panels=1, is_unpacked=True)


@typed_intrinsic
def _new_chunk(_: Any, panel: Any) -> Any:
    """Return room on the stack for _CHUNK_LINES lines. The pointer has the panel's type, and so its format."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, _I8, size=_CHUNK_LINES * _LINE)
        room.align = _CACHE_LINE
        return builder.bitcast(room, args[0].type)

    return panel(panel), emit


@typed_intrinsic
def _unpack(_: Any, chunk: Any, panel: Any, groups: Any, steps: Any) -> Any:
    """Write some groups of a panel as plain scales, and int16 or float32 weights."""
    format = _FORMATS[panel.dtype]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        chunk, panel, groups, steps = args
        with cgutils.for_range(builder, groups) as loop:
            source = _GroupReader(builder, format, panel, loop.index, steps)
            target = _GroupReader(builder, format.unpacked(), chunk, loop.index, steps)
            for vector in range(VECTORS):
                _store(builder, target.header, 4 * LANES * vector, source.scales(vector))
            with cgutils.for_range_slice(builder, I64(0), steps, I64(_UNROLL)) as (first_step, _):
                codes = source.codes(first_step)
                weights = [source.weights(codes, step, vector) for step in range(_UNROLL) for vector in range(VECTORS)]
                for index, vector_of_weights in enumerate(weights):
                    _store(builder, target.codes(first_step), 4 * LANES * index, vector_of_weights)

    return types.void(chunk, panel, types.int64, types.int64), emit


def multiply_groups(rows: int, out: Pointer, x: Pointer, panels: Any, strip: int, depth: int) -> None:
    """Set `out[:rows, :2 * PANEL] = x[:rows, :depth] @ panels[:, strip]`. panels: [2, strips, groups, a group]."""
    _, strips, groups, group_width = panels.shape
    steps = depth // groups
    group_bytes = group_width * panels.itemsize
    apart = strips * groups * group_bytes
    first_panel = at(panels, strip * groups * group_width)
    for i in range(0, rows * 2 * PANEL, LANES):
        store(out, i, splat(0.0))

    if rows == 1:  # one panel would give too few chains
        _wide_tile(rows, _TileOperands(out, x, depth, first_panel, groups, steps, apart, first_panel, 0))
    elif rows <= _FEW_ROWS:
        for half in range(2):
            panel = bytes_after(first_panel, half * apart)
            _unpacking_tile(rows, _TileOperands(at(out, half * PANEL), x, depth, panel, groups, steps, 0, panel, 0))
    else:
        chunk_groups = _CHUNK_LINES // (steps + 1)
        for group in range(0, groups, chunk_groups):
            count = min(chunk_groups, groups - group)
            for half in range(2):
                panel = bytes_after(first_panel, half * apart + group * group_bytes)
                ahead = bytes_after(panel, chunk_groups * group_bytes)
                own_out = at(out, half * PANEL)
                operands = _TileOperands(own_out, at(x, group * steps), depth, panel, count, steps, 0, ahead, 0)
                _multiply_chunk(rows, operands, count * group_bytes)


@routine
def _multiply_chunk(rows: int, operands: _TileOperands, size: int) -> None:
    """Unpack `size` bytes of a panel, and multiply all rows by them. Each tile prefetches its share of as many more."""
    out, x, x_stride, panel, groups, steps, _, ahead, _ = operands
    chunk = _new_chunk(panel)
    _unpack(chunk, panel, groups, steps)
    tiles = ceil_div(rows, ROWS)
    share = ceil_div(size, tiles)
    pace = ceil_div(share, groups * steps // _UNROLL)
    for tile in range(tiles):
        count = rows_of_tile(rows, tiles - tile)
        own_ahead = bytes_after(ahead, tile * share)
        _chunk_tile(count, _TileOperands(out, x, x_stride, chunk, groups, steps, 0, own_ahead, pace))
        out = at(out, count * 2 * PANEL)
        x = at(x, count * x_stride)
        rows -= count
