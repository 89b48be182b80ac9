"""The steps after a product that `linear.py` cannot take: joining its result to others, and a late activation."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu import functions
from trifocal_kernels.cpu.functions import times_sigmoid
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.simd import at, copy_floats, load_until, store_until
from trifocal_kernels.cpu.target import LANES
from trifocal_kernels.cpu.team import Team, end_phase, next_task
from trifocal_kernels.operands import Activation

PHASES = 1


def activated_width(width: int, activation: Activation) -> int:
    return width // 2 if activation == Activation.GATED_SILU else width


@routine
def _activate_row(out: np.ndarray, x: np.ndarray, row: int, activation: int) -> None:
    """Give the very bits that `linear.py` does."""
    width = out.shape[1]
    results = at(out, row * width)
    values = at(x, row * x.shape[1])
    for i in range(0, width, LANES):
        value = load_until(values, i, width, 0.0)
        if activation == Activation.GATED_SILU.value:
            value = times_sigmoid(value, value) * load_until(at(values, width), i, width, 0.0)
        else:
            value = functions.activate(value, activation)
        store_until(results, i, width, value)


@routine
def team_activate(team: Team, out: np.ndarray, x: np.ndarray, activation: int) -> Team:
    """Compute `Kernels.activate` into `out`. A task is a row."""
    done = 0
    while True:
        row = next_task(team, len(x))
        if row < 0:
            break
        _activate_row(out, x, row, activation)
        done += 1
    return end_phase(team, done, len(x))


@kernel
def activate(out: np.ndarray, x: np.ndarray, activation: int) -> None:
    for row in prange(len(x)):
        _activate_row(out, x, np.int64(row), activation)


@routine
def team_copy_columns(team: Team, out: np.ndarray, x: np.ndarray, first_column: int) -> Team:
    """Copy `x` to some columns of `out`, as one part of `Kernels.concatenate`. A task is a row."""
    rows, width = x.shape
    done = 0
    while True:
        row = next_task(team, rows)
        if row < 0:
            break
        copy_floats(at(out, row * out.shape[1] + first_column), at(x, row * width), width)
        done += 1
    return end_phase(team, done, rows)
