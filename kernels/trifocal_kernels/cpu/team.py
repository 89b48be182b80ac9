"""How a kernel's threads share its work, which is a series of phases, each made of tasks.

Each thread has a contiguous share of a phase, so that it streams through memory. One that finishes takes from the
others' shares. A phase ends when its tasks are reported done, not when every thread has arrived, so the others go on
without a thread that lost its core to the router while it waited.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import intrinsic

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import I32, Pointer, at, call

Team: TypeAlias = tuple[Pointer, int, int]  # the current phase's counters; this thread; how many there are

_SPACING = 16  # counters lie on different cache lines
_SPINS = 250_000  # about 0.1 ms, which is longer than a task of a decode step


def _atomic(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def operation(_: Any, counter: Any, amount: Any) -> Any:
        return types.int64(counter, types.int64), lambda context, builder, signature, args: emit(builder, *args)

    return operation


_fetch_and_add = _atomic(lambda builder, counter, amount: builder.atomic_rmw("add", counter, amount, "acq_rel"))
_missing_to = _atomic(
    lambda builder, counter, n: builder.sub(n, builder.load_atomic(counter, "acquire", 8, typ=n.type))
)


@intrinsic
def _nap(_: Any) -> Any:
    return types.int32(), lambda context, builder, signature, args: call(builder, "usleep", I32, I32(1))


@routine
def new_counters(phases: int, threads: int) -> np.ndarray:
    """For each phase, how many tasks have been taken from each thread's share, and how many are done."""
    return np.zeros(phases * (threads + 1) * _SPACING, np.int64)


@routine
def next_task(team: Team, tasks: int) -> int:
    """A task that no thread has taken yet, or -1."""
    counters, thread, threads = team
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        if _missing_to(at(counters, owner * _SPACING), end - first) > 0:
            task = first + _fetch_and_add(at(counters, owner * _SPACING), 1)
            if task < end:
                return task
    return -1


@routine
def end_phase(team: Team, done: int, tasks: int) -> Team:
    """Report this thread's tasks, and wait for the rest. A long wait is slept, to free a core for the laggard."""
    counters, thread, threads = team
    total, spins = at(counters, threads * _SPACING), 0
    if done:
        _fetch_and_add(total, done)
    while _missing_to(total, tasks):
        spins += 1
        if spins > _SPINS:
            _nap()
    return at(total, _SPACING), thread, threads


@routine
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
