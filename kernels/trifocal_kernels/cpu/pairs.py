"""Products that take two steps of depth at once. A 32-bit word of the activations then holds two 16-bit values.

bfloat16 weights meet bfloat16 activations, where the processor has an instruction for that. int8 weights always meet
int16 activations, whose sums are exact; LLVM uses VNNI for them where it exists.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import (
    FLOATS,
    I16,
    I32,
    WORDS,
    Pointer,
    call,
    copysign,
    lane_max,
    lane_sum,
    load_until,
    maximum,
    multiply_add,
    put,
    splat,
)
from trifocal_kernels.cpu.target import FEATURES, HAS_PAIR_PRODUCT, LANES

SHORTS = ir.VectorType(I16, 2 * LANES)
_LARGEST_SUM = 0.98 * 2**31 / 127  # of a row's magnitudes, so that no weights can overflow int32
_SHORT_PRODUCTS = {8: ("avx2", "llvm.x86.avx2.pmadd.wd"), 16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512")}


class _BfloatType(ir.HalfType):
    """llvmlite has no such type, but LLVM knows its name."""

    _instance_cache = None

    def __str__(self) -> str:
        return "bfloat"


_BfloatType._create_instance()


def bfloat16_halves(builder: Any, words: Any) -> list[Any]:
    """The low and the high half of each word, as float32."""
    halves = builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-0x10000] * LANES))
    return [builder.bitcast(half, FLOATS) for half in halves]


def add_bfloat16_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    if HAS_PAIR_PRODUCT:
        a, b = (builder.bitcast(words, ir.VectorType(_BfloatType(), 2 * LANES)) for words in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
    (a_low, a_high), (b_low, b_high) = (bfloat16_halves(builder, builder.bitcast(words, WORDS)) for words in (a, b))
    return multiply_add(builder, a_low, b_low, multiply_add(builder, a_high, b_high, total))


def add_short_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    a, (feature, instruction) = builder.bitcast(a, SHORTS), _SHORT_PRODUCTS.get(LANES, ("", ""))
    if feature in FEATURES:
        return builder.add(total, call(builder, instruction, WORDS, a, b))
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    even, odd = (builder.shuffle_vector(products, products, WORDS(list(range(n, 2 * LANES, 2)))) for n in (0, 1))
    return builder.add(total, builder.add(even, odd))


@routine
def round_to_bfloat16(out: Pointer, x: Pointer, count: int) -> None:
    for i in range(count):
        put(out, i, x[i])


@routine
def round_to_shorts(out: Pointer, x: Pointer, count: int) -> np.float32:
    """As finely as int16 and the sums allow. Returns what a unit is worth."""
    largest, total = splat(0.0), splat(0.0)
    for i in range(0, count, LANES):
        size = copysign(load_until(x, i, count, 0.0), 1.0)
        largest, total = maximum(largest, size), total + size
    unit = np.float32(np.maximum(lane_sum(total) / _LARGEST_SUM, lane_max(largest) / 32766) + 1e-30)  # keeps a NaN
    per_unit = np.float32(1) / unit
    for i in range(count):
        out[i] = np.int32(np.rint(x[i] * per_unit))
    return unit
