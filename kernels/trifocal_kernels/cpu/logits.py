"""The sampler's passes over rows of logits."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.functions import LOG2_E, exp2
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.simd import Pointer, at, lane_max, lane_sum, load_until, maximum, splat, store_until
from trifocal_kernels.cpu.target import LANES

_RUN = 512  # probabilities that are added up in float32. In a longer run the smallest would be lost.


@routine
def _log_softmax_row(out: Pointer, logits: Pointer, count: int) -> None:
    highest = splat(-np.inf)
    for i in range(0, count, LANES):
        highest = maximum(highest, load_until(logits, i, count, -np.inf))
    highest = splat(lane_max(highest))
    total = 0.0
    for start in range(0, count, _RUN):
        part = splat(0.0)
        for i in range(start, min(start + _RUN, count), LANES):
            part = part + exp2((load_until(logits, i, count, -np.inf) - highest) * LOG2_E)
        total += lane_sum(part)
    log_total = splat(np.log(total))
    for i in range(0, count, LANES):
        store_until(out, i, count, load_until(logits, i, count, 0.0) - highest - log_total)


@kernel
def log_softmax(out: np.ndarray, logits: np.ndarray) -> None:
    rows, count = logits.shape
    for row in prange(rows):
        _log_softmax_row(at(out, row * count), at(logits, row * count), count)


@kernel
def penalize(logits: np.ndarray, tallies: np.ndarray, pairs: np.ndarray, penalties: np.ndarray) -> None:
    """Compute `Kernels.penalize`."""
    for index in range(len(pairs)):
        values = logits[pairs[index, 0]]
        own_tallies = tallies[pairs[index, 1]]
        repetition = penalties[index, 0]
        frequency = penalties[index, 1]
        presence = penalties[index, 2]
        for token in range(len(values)):
            tally = own_tallies[token]
            if tally > 0:
                value = values[token]
                value = value / repetition if value > 0 else value * repetition
                values[token] = value - np.float32(tally - 1) * frequency - np.float32(tally > 1) * presence


@kernel
def mask_logits(logits: np.ndarray, rows: np.ndarray, allowed: np.ndarray) -> None:
    """Compute `Kernels.mask_logits`."""
    for index in range(len(rows)):
        values = logits[rows[index]]
        own_bits = allowed[index]
        for token in range(len(values)):
            is_allowed = own_bits[token >> 3] >> (token & 7) & 1
            values[token] = values[token] if is_allowed else np.float32(-np.inf)
