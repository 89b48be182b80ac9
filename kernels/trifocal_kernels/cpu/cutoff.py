"""The threshold behind top-k and top-p, found by bisection instead of a sort."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.simd import Pointer, at, lane_sum, load, load_until, splat, where_at_least
from trifocal_kernels.cpu.target import LANES

_INFINITY = 0x7F800000  # its rank


@routine
def _float_ranked(rank: int) -> np.float32:
    """Return the float32 that lies `rank` representable numbers above zero."""
    return np.uint32(rank if rank >= 0 else 0x80000000 - rank).view(np.float32)


@routine
def _weight_from(threshold: float, scores: Pointer, weights: Pointer, count: int) -> float:
    """Add up the weights of the scores that reach the threshold."""
    even = splat(0.0)
    odd = splat(0.0)
    paired = count - count % (2 * LANES)
    for i in range(0, paired, 2 * LANES):
        even = even + where_at_least(load(scores, i), threshold, load(weights, i))
        odd = odd + where_at_least(load(scores, i + LANES), threshold, load(weights, i + LANES))
    for i in range(paired, count, LANES):
        even = even + where_at_least(load_until(scores, i, count, 0.0), threshold, load_until(weights, i, count, 0.0))
    return lane_sum(even + odd)


@kernel
def cutoff(out: np.ndarray, scores: np.ndarray, weights: np.ndarray, targets: np.ndarray) -> None:
    """Compute `Kernels.cutoff`. out, targets: [rows]. scores, weights: [rows, vocabulary]."""
    rows, count = scores.shape
    for row in prange(rows):
        row_scores = at(scores, row * count)
        row_weights = at(weights, row * count)
        low = -_INFINITY
        high = _INFINITY
        while high - low > 1:
            middle = (low + high) // 2
            if _weight_from(_float_ranked(middle), row_scores, row_weights, count) >= targets[row]:
                low = middle
            else:
                high = middle
        out[row] = _float_ranked(low)
