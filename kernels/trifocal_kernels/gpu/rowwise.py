"""Kernels in which a program works on one row.

Widths are not constants, so that each kernel has only a few forms, all of which the check at the start compiles.
"""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + start + columns, columns < width, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / width + epsilon)
    tl.store(out + start + columns, row * tl.load(weight + columns, columns < width, 0.0), columns < width)


@triton.jit
def gated_silu(out: tl.tensor, x: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Set [rows, width] `out` to `silu(gate) * up`. x: [rows, 2 * width], the gates first."""
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * start + columns, columns < width, 0.0).to(tl.float32)
    up = tl.load(x + 2 * start + width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + start + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def sigmoid_gate(x: tl.tensor, gates: tl.tensor, width: tl.tensor, ONE_GATE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Compute `Kernels.sigmoid_gate`. x: [rows, width]. gates: the same, or with `ONE_GATE` [rows, 1]."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row) if ONE_GATE else tl.load(gates + row * width + columns, columns < width, 0.0)
    values = tl.load(x + row * width + columns, columns < width, 0.0)
    tl.store(x + row * width + columns, values * tl.sigmoid(gate.to(tl.float32)), columns < width)


@triton.jit
def _float_ranked(rank: tl.tensor) -> tl.tensor:
    """Return the float32 that lies `rank` representable numbers above zero."""
    return tl.where(rank < 0, -1.0, 1.0) * tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["targets"])
def cutoff(
    out: tl.tensor,
    scores: tl.tensor,
    weights: tl.tensor,
    targets: tl.tensor,
    width: tl.tensor,
    WIDTH_MULTIPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `Kernels.cutoff` by bisection over the ranks of all float32 values, from minus to plus infinity."""
    width = width // WIDTH_MULTIPLE * WIDTH_MULTIPLE  # which tells the compiler how wide its loads may be
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    low = tl.full([], -0x7F800000, tl.int64)
    high = tl.full([], 0x7F800000, tl.int64)
    for _ in range(32):
        middle = low + (high - low) // 2
        threshold = _float_ranked(middle)
        total = tl.zeros([BLOCK], tl.float32)
        for first in range(0, width, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            score = tl.load(scores + row * width + columns, columns < width, 0.0)
            total += tl.where(score >= threshold, tl.load(weights + row * width + columns, columns < width, 0.0), 0.0)
        reached = tl.sum(total, 0) >= target
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    tl.store(out + row, _float_ranked(low))
