"""Changes to some rows of the logits, in place. A program has one block of one row, and touches only what changes.

Each is compiled once for every vocabulary, so the check at the start leaves nothing to compile.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width"])
def penalize(
    logits: tl.tensor,  # [samples, width]
    tallies: tl.tensor,  # [slots, width], int16
    pairs: tl.tensor,  # [penalized, 2]
    penalties: tl.tensor,  # [penalized, 3]
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `Kernels.penalize`."""
    index = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = logits + tl.load(pairs + 2 * index).to(tl.int64) * width
    tally = tl.load(tallies + tl.load(pairs + 2 * index + 1).to(tl.int64) * width + columns, columns < width, 0)
    repetition = tl.load(penalties + 3 * index)
    frequency = tl.load(penalties + 3 * index + 1)
    presence = tl.load(penalties + 3 * index + 2)

    values = tl.load(row + columns, tally > 0, 0.0)
    values = tl.where(values > 0, values / repetition, values * repetition)
    values = values - (tally.to(tl.float32) - 1) * frequency - tl.where(tally > 1, presence, 0.0)
    tl.store(row + columns, values, tally > 0)


@triton.jit(do_not_specialize=["width", "mask_bytes"])
def mask_logits(
    logits: tl.tensor,  # [samples, width]
    rows: tl.tensor,  # [masked]
    allowed: tl.tensor,  # [masked, mask_bytes], uint8
    width: tl.tensor,
    mask_bytes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `Kernels.mask_logits`."""
    index = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(allowed + index * mask_bytes + columns // 8, columns < width, 0).to(tl.int32)
    is_forbidden = ((byte >> (columns % 8)) & 1) == 0
    row = logits + tl.load(rows + index).to(tl.int64) * width
    tl.store(row + columns, float("-inf"), is_forbidden & (columns < width))
