"""Products in 16-bit fixed point, which x86 processors take faster than float32 ones.

Each row of activations, and each output's weights, is scaled by a unit of its own and rounded to int16. A 32-bit word
then holds two steps of depth. No sum of products exceeds the product of the two rows' Euclidean lengths, so bounding
those keeps it within int32, where it is exact.

A row of up to 30,000 values loses less of its length than in bfloat16. But the error is the same for all its values, so
a very large one makes the others coarse. `fixed_point_packing.py` keeps that from showing in a product.
"""

from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import (
    I16,
    I32,
    WORDS,
    Pointer,
    call,
    copysign,
    fma,
    lane_max,
    lane_sum,
    load_until,
    maximum,
    splat,
)
from trifocal_kernels.cpu.target import FEATURES, LANES

SHORTS = ir.VectorType(I16, 2 * LANES)
LONGEST = 46_000.0  # the square root of 2 ** 31, less what rounding can add


class _Instruction(NamedTuple):
    feature: str  # of the processors that have it
    name: str


# By the number of lanes.
_VNNI = {8: _Instruction("avxvnni", "{vex} vpdpwssd"), 16: _Instruction("avx512vnni", "vpdpwssd")}
_PMADD = {
    8: _Instruction("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: _Instruction("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}

llvm.initialize_native_asmparser()


def add_short_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Emit code that adds, to each int32 of `total`, the two products of the int16 pairs in `a` and `b`.

    The addition is in assembly: LLVM would split a VNNI instruction, regroup the sums, and run out of registers.
    """

    def assemble(text: str, *operands: Any) -> Any:
        register = "x" if LANES == 8 else "v"
        signature = ir.FunctionType(WORDS, [operand.type for operand in operands])
        constraints = ",".join([f"={register}", "0", *register * (len(operands) - 1)])
        return builder.asm(signature, text, constraints, operands, side_effect=True)

    a = builder.bitcast(a, SHORTS)
    if LANES in _VNNI and _VNNI[LANES].feature in FEATURES:
        return assemble(f"{_VNNI[LANES].name} $3, $2, $0", total, a, b)
    if LANES in _PMADD and _PMADD[LANES].feature in FEATURES:
        return assemble("vpaddd $2, $0, $0", total, call(builder, _PMADD[LANES].name, WORDS, a, b))
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    even = builder.shuffle_vector(products, products, WORDS(list(range(0, 2 * LANES, 2))))
    odd = builder.shuffle_vector(products, products, WORDS(list(range(1, 2 * LANES, 2))))
    return builder.add(total, builder.add(even, odd))


@routine
def longest_beside_int8(count: int) -> float:
    """Return the greatest length of a row whose product with any `count` int8 weights fits in int32.

    LONGEST leaves room for the code -128.
    """
    return LONGEST**2 / (127 * np.sqrt(count))


@routine
def round_row(out: Pointer, x: Pointer, count: int, longest: float) -> np.float32:
    """Round a row as finely as int16 and a length of at most `longest` allow. Returns what a unit is worth."""
    largest = splat(0.0)
    squares = splat(0.0)
    for i in range(0, count, LANES):
        size = copysign(load_until(x, i, count, 0.0), 1.0)
        largest = maximum(largest, size)
        squares = fma(size, size, squares)
    length = np.sqrt(lane_sum(squares))
    unit = np.float32(np.maximum(length / longest, lane_max(largest) / 32766) + 1e-30)  # keeps a NaN
    per_unit = np.float32(1) / unit
    for i in range(count):
        out[i] = np.int32(np.rint(x[i] * per_unit))
    return unit
