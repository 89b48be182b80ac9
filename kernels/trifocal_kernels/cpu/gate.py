"""The sigmoid gate, of attention's output and of a shared expert."""

import numpy as np
from numba import prange

from trifocal_kernels.cpu.functions import times_sigmoid
from trifocal_kernels.cpu.jit import kernel, routine
from trifocal_kernels.cpu.simd import at, load_until, splat, store_until
from trifocal_kernels.cpu.target import LANES
from trifocal_kernels.cpu.team import Team, end_phase, next_task

PHASES = 1


@routine
def _gate_row(x: np.ndarray, gate: np.ndarray, row: int) -> None:
    width = x.shape[1]
    values = at(x, row * width)
    gates = at(gate, row * gate.shape[1])
    for i in range(0, width, LANES):
        argument = splat(gates[0]) if gate.shape[1] == 1 else load_until(gates, i, width, 0.0)
        store_until(values, i, width, times_sigmoid(load_until(values, i, width, 0.0), argument))


@routine
def team_sigmoid_gate(team: Team, x: np.ndarray, gate: np.ndarray) -> Team:
    """Compute `Kernels.sigmoid_gate`. A task is a row."""
    done = 0
    while True:
        row = next_task(team, len(x))
        if row < 0:
            break
        _gate_row(x, gate, row)
        done += 1
    return end_phase(team, done, len(x))


@kernel
def sigmoid_gate(x: np.ndarray, gate: np.ndarray) -> None:
    for row in prange(len(x)):
        _gate_row(x, gate, np.int64(row))
