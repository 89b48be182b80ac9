"""RMSNorm and LayerNorm."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.arrays import NormArrays
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.simd import Pointer, at, fma, lane_sum, load_until, splat, store_until
from trifocal_kernels.cpu.target import LANES
from trifocal_kernels.cpu.team import Team, end_phase, next_task

PHASES = 1


@routine
def normalize_row(out: Pointer, x: Pointer, width: int, norm: Pointer, has_bias: bool, epsilon: float) -> None:
    """Normalise `x` into `out`, which may be `x`. `norm` is the weight, followed by the bias of a LayerNorm."""
    mean = np.float32(0)
    if has_bias:
        total = splat(0.0)
        for i in range(0, width, LANES):
            total = total + load_until(x, i, width, 0.0)
        mean = np.float32(lane_sum(total) / width)
    squares = splat(0.0)
    for i in range(0, width, LANES):
        centred = load_until(x, i, width, mean) - mean
        squares = fma(centred, centred, squares)
    scale = 1 / np.sqrt(lane_sum(squares) / width + epsilon)
    for i in range(0, width, LANES):
        value = (load_until(x, i, width, 0.0) - mean) * scale * load_until(norm, i, width, 0.0)
        if has_bias:
            value = value + load_until(at(norm, width), i, width, 0.0)
        store_until(out, i, width, value)


@routine
def team_normalize(team: Team, out: np.ndarray, x: np.ndarray, norm: NormArrays) -> Team:
    """Compute `Kernels.normalize` into `out`. A task is a row."""
    rows, width = x.shape
    vectors, epsilon = norm
    done = 0
    while True:
        row = next_task(team, rows)
        if row < 0:
            break
        normalize_row(at(out, row * width), at(x, row * width), width, at(vectors, 0), len(vectors) == 2, epsilon)
        done += 1
    return end_phase(team, done, rows)


@kernel
def normalize(out: np.ndarray, x: np.ndarray, norm: NormArrays) -> None:
    rows, width = x.shape
    vectors, epsilon = norm
    for row in prange(rows):
        normalize_row(at(out, row * width), at(x, row * width), width, at(vectors, 0), len(vectors) == 2, epsilon)
