"""Changes to some rows of the logits, in place."""

import numpy as np

from trifocal_kernels.cpu.jit import kernel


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
