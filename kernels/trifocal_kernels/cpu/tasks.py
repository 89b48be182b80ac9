"""Hands a kernel's tasks to its threads.

Each thread has a contiguous share, so that it streams through memory. One that finishes takes from
the others' shares, so that a thread that lost its core to the router does not hold up the step.
"""

import numpy as np

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import Pointer, at, fetch_and_increment

_SPACING = 16  # counters lie on different cache lines


@routine
def new_counters(threads: int) -> np.ndarray:
    return np.zeros(threads * _SPACING, np.int64)


@routine
def next_task(counters: Pointer, thread: int, threads: int, tasks: int) -> int:
    """A task that no thread has taken yet, or -1."""
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        if first + counters[owner * _SPACING] < end:
            task = first + fetch_and_increment(at(counters, owner * _SPACING))
            if task < end:
                return task
    return -1


@routine
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
