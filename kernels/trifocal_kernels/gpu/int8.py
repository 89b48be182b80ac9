"""The product with int8 weights for a decode step, which is bound by reading them."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def multiply_int8(
    out: tl.tensor,  # [rows, OUTPUTS]
    x: tl.tensor,  # [rows, INPUTS]
    weight: tl.tensor,  # [OUTPUTS, INPUTS], int8
    scale: tl.tensor,  # [OUTPUTS]
    bias: tl.tensor,  # [OUTPUTS], or None
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """Multiply all rows by one block of outputs in each program. The weights are widened in registers."""
    row = tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_row = (row < rows)[:, None]
    is_output = output < OUTPUTS
    sums = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, BLOCK_INPUTS):
        inputs = (first + tl.arange(0, BLOCK_INPUTS))[None, :]
        part = tl.load(x + row[:, None] * INPUTS + inputs, is_row & (inputs < INPUTS), 0.0)
        weights = tl.load(weight + output[:, None] * INPUTS + inputs, is_output[:, None] & (inputs < INPUTS), 0)
        sums = tl.dot(part, tl.trans(weights.to(part.dtype)), sums, input_precision="ieee")
    sums *= tl.load(scale + output, is_output, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + output, is_output, 0.0)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + output[None, :], sums, is_row & is_output[None, :])
