"""Copies of recurrent states, in one launch a layer. Beams make many in each step."""

import numpy as np
import triton
import triton.language as tl

from trifocal_kernels.operands import StateCache
from trifocal_kernels.transfer import upload

_BLOCK = 1024


def copy_in_order(caches: list[StateCache], sources: list[int], destinations: list[int]) -> None:
    """Compute `Kernels.copy_states`."""
    pairs = upload(np.array([sources, destinations], np.int32), caches[0].matrices.device)
    for cache in caches:
        matrix_values = cache.matrices.stride(0)
        history_values = cache.history.stride(0)
        copy_states[(triton.cdiv(max(matrix_values, history_values), _BLOCK),)](
            cache.matrices, cache.history, pairs, len(sources), matrix_values, history_values, _BLOCK
        )


@triton.jit(do_not_specialize=["count"])
def copy_states(
    matrices: tl.tensor,  # [states, matrix_values]
    history: tl.tensor,  # [states, history_values]
    pairs: tl.tensor,  # [2, count]: the sources, and the destinations
    count: tl.tensor,
    matrix_values: tl.tensor,
    history_values: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Make every copy of one block in each program. A thread reads only what it wrote itself, so the order holds."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for pair in range(count):
        source = tl.load(pairs + pair).to(tl.int64)
        destination = tl.load(pairs + count + pair).to(tl.int64)
        matrix = tl.load(matrices + source * matrix_values + index, index < matrix_values)
        inputs = tl.load(history + source * history_values + index, index < history_values)
        tl.store(matrices + destination * matrix_values + index, matrix, index < matrix_values)
        tl.store(history + destination * history_values + index, inputs, index < history_values)
