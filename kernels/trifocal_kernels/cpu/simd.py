"""Vectors and pointers as Numba values, so that kernels read as ordinary loops.

A `Vector` is LANES float32 values in a register. Its operators take a vector or a number on either
side. Nothing here lets LLVM reorder arithmetic, so results depend on the source alone.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from trifocal_kernels.cpu.target import LANES

Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Emitter: TypeAlias = Callable[..., Any]

FLOATS_IN_CACHE_LINE = 16

# LLVM's types.
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)

# Numba's types for what it has no name for. See `arrays.as_array`.
BFLOAT16 = types.uint16
FLOAT16 = types.int16
PAIRS = types.int32  # two int16 values that follow each other in depth
# And for the panels of weights in groups, whose headers and codes are read as bytes. See `grouped_panel.py`.
INT4 = types.uint32
GROUPED_INT8 = types.uint64
FP8 = types.uint8
INT4_AS_FLOATS = types.int64
GROUPED_INT8_AS_FLOATS = types.float64
IN_GROUPS = INT4, GROUPED_INT8, FP8, INT4_AS_FLOATS, GROUPED_INT8_AS_FLOATS


class VectorType(types.Type):
    pass


vector = VectorType("vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def broadcast(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(one, one, WORDS([0] * LANES))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == vector else broadcast(builder, context.cast(builder, value, kind, types.float32))


def _elementwise(emit: Emitter, arity: int, result: Any = vector, function: Any = None) -> Any:
    """Define `function` (by default a new one) on vectors and numbers as `emit(builder, *vectors)`."""
    is_operator = function is not None
    function = function or (lambda *args: None)

    def typer(a: Any, b: Any = None, c: Any = None) -> Any:
        kinds = (a, b, c)[:arity]
        accepted = all(kind == vector or isinstance(kind, types.Number) for kind in kinds)
        return result if accepted and (vector in kinds or not is_operator) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [_as_vector(context, builder, value, kind) for value, kind in zip(args, signature.args, strict=True)]
        return emit(builder, *vectors)

    type_callable(function)(lambda context: typer)
    if is_operator:
        for kinds in (vector, vector), (vector, types.Number), (types.Number, vector):
            lower_builtin(function, *kinds)(lower)
    else:
        lower_builtin(function, *[types.Any] * arity)(lower)
    return function


def _fold(combine: Emitter) -> Emitter:
    """Combine a vector's lanes pairwise, in a fixed order."""

    def emit(builder: Any, v: Any) -> Any:
        step = LANES // 2
        while step:
            partners = builder.shuffle_vector(v, v, WORDS([lane ^ step for lane in range(LANES)]))
            v = combine(builder, v, partners)
            step //= 2
        return builder.extract_element(v, I32(0))

    return emit


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _where_at_least(builder: Any, a: Any, b: Any, v: Any) -> Any:
    """Emit `v` in the lanes where `a >= b`, and zero in the others."""
    return builder.select(builder.fcmp_ordered(">=", a, b), v, FLOATS([0.0] * LANES))


def _shift_into_exponent(builder: Any, v: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(v, WORDS), WORDS([23] * LANES)), FLOATS)


def _round_to_pairs(builder: Any, low: Any, high: Any, scale: Any) -> Any:
    """Emit words whose halves are `low * scale` and `high * scale`, rounded. Both must be from 0 to 32,767."""
    rounder = FLOATS([2.0**23] * LANES)  # adding it leaves the nearest integer in the low bits
    low, high = (builder.bitcast(multiply_add(builder, half, scale, rounder), WORDS) for half in (low, high))
    pairs = builder.or_(builder.and_(low, WORDS([0xFFFF] * LANES)), builder.shl(high, WORDS([16] * LANES)))
    return builder.bitcast(pairs, FLOATS)


_elementwise(ir.IRBuilder.fadd, 2, function=operator.add)
_elementwise(ir.IRBuilder.fsub, 2, function=operator.sub)
_elementwise(ir.IRBuilder.fmul, 2, function=operator.mul)
_elementwise(ir.IRBuilder.fdiv, 2, function=operator.truediv)

splat = _elementwise(lambda builder, v: v, 1)
fma = _elementwise(multiply_add, 3)
maximum = _elementwise(_larger, 2)  # gives the second operand where either is NaN
minimum = _elementwise(_smaller, 2)
copysign = _elementwise(lambda builder, a, b: call(builder, f"llvm.copysign.v{LANES}f32", FLOATS, a, b), 2)
shift_into_exponent = _elementwise(_shift_into_exponent, 1)
where_at_least = _elementwise(_where_at_least, 3)
round_to_pairs = _elementwise(_round_to_pairs, 3)
lane_sum = _elementwise(_fold(ir.IRBuilder.fadd), 1, types.float32)
lane_max = _elementwise(_fold(_larger), 1, types.float32)


def typed_intrinsic(define: Callable[..., Any]) -> Any:
    """Define a Numba intrinsic, and hide from mypy that callers leave out its first parameter."""
    return intrinsic(define)


@typed_intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """Return a pointer `offset` elements into a contiguous array, or past another pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, offset = args
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [offset])

    return types.CPointer(base.dtype)(base, types.int64), emit


@typed_intrinsic
def load(_: Any, source: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, offset = args
        return builder.load(builder.gep(source, [offset]), align=4, typ=FLOATS)

    return vector(source, types.int64), emit


@typed_intrinsic
def store(_: Any, destination: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        destination, offset, value = args
        builder.store(value, builder.bitcast(builder.gep(destination, [offset]), FLOATS.as_pointer()), align=4)

    return types.void(destination, types.int64, vector), emit


def _lanes_before(builder: Any, offset: Any, end: Any) -> Any:
    count = broadcast(builder, builder.trunc(builder.sub(end, offset), I32))
    return builder.icmp_signed("<", WORDS(list(range(LANES))), count)


@typed_intrinsic
def load_until(_: Any, source: Any, offset: Any, end: Any, filler: Any) -> Any:
    """Load a vector whose lanes from `end` on are not read, and hold `filler`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, offset, end, filler = args
        address = builder.gep(source, [offset])
        mask = _lanes_before(builder, offset, end)
        fillers = broadcast(builder, filler)
        return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, I32(4), mask, fillers)

    return vector(source, types.int64, types.int64, types.float32), emit


@typed_intrinsic
def store_until(_: Any, destination: Any, offset: Any, end: Any, value: Any) -> Any:
    """Store a vector, except for its lanes from `end` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        destination, offset, end, value = args
        address = builder.gep(destination, [offset])
        # A masked store is very slow on AMD processors, so whole vectors branch around it.
        is_whole = builder.icmp_signed("<=", builder.add(offset, I64(LANES)), end)
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, builder.bitcast(address, FLOATS.as_pointer()), align=4)
            with partial:
                mask = _lanes_before(builder, offset, end)
                call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, I32(4), mask)

    return types.void(destination, types.int64, types.int64, vector), emit


@typed_intrinsic
def store_scalar(_: Any, destination: Any, offset: Any, value: Any) -> Any:
    """Store one float32, rounded to nearest even if the destination is 16-bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start, offset, number = args
        if destination.dtype == BFLOAT16:
            bits = builder.bitcast(number, I32)
            half = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            number = builder.trunc(builder.lshr(builder.add(bits, half), I32(16)), I16)
        elif destination.dtype == FLOAT16:
            number = builder.bitcast(builder.fptrunc(number, ir.HalfType()), I16)
        builder.store(number, builder.gep(start, [offset]))

    return types.void(destination, types.int64, types.float32), emit


@typed_intrinsic
def as_shorts(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], I16.as_pointer())

    return types.CPointer(types.int16)(pointer), emit


@typed_intrinsic
def as_integers(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], I32.as_pointer())

    return types.CPointer(types.int32)(pointer), emit


@typed_intrinsic
def copy_floats(_: Any, destination: Any, source: Any, count: Any) -> Any:
    """Copy the bits of `count` floats, between runs that do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *args, itemsize=4)

    return types.void(destination, source, types.int64), emit


@typed_intrinsic
def bytes_after(_: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, count = args
        return builder.bitcast(builder.gep(builder.bitcast(start, cgutils.voidptr_t), [count]), start.type)

    return pointer(pointer, types.int64), emit


def emit_prefetch(builder: Any, address: Any, level: int) -> None:
    line = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


@typed_intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, signature, args: emit_prefetch(builder, args[0], level=1)


@typed_intrinsic
def prefetch_for_later(_: Any, pointer: Any) -> Any:
    """Prefetch into the second-level cache."""
    return types.void(pointer), lambda context, builder, signature, args: emit_prefetch(builder, args[0], level=2)


@typed_intrinsic
def keep_alive(_: Any, array: Any) -> Any:
    """Keep an array alive up to here. Numba frees it after its last use, and a pointer into it does not count."""
    return types.void(array), lambda *emit_arguments: None


@typed_intrinsic
def has_dtype(_: Any, array: Any, kind: Any) -> Any:
    """Return whether the array's elements are of that kind, as a compile-time constant."""
    return types.boolean(array, kind), lambda *emit_arguments: ir.IntType(1)(array.dtype == kind.instance_type)
