"""How the threads of a parallel region share its work, which is a series of phases, each made of tasks.

Each thread has a contiguous share of a phase, so that it streams through memory. One that finishes steals from the
others' shares. A phase ends when its tasks are reported done, not when every thread has arrived, so the others go on
without a thread that lost its core to the router while it waited.

Every thread calls a routine named `team_*` with the same operands, and gets back the team for the next phase.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import I32, I64, Pointer, at, call, typed_intrinsic

TASKS_PER_THREAD = 8  # are enough that little time is lost to the last of a phase
_SPACING = 16  # counters lie on different cache lines
_SPINS = 250_000  # about 0.1 ms, which is longer than a task of a decode step


class Team(NamedTuple):
    """One thread's view of the threads in its parallel region."""

    counters: Pointer  # of the current phase; those of later phases follow
    thread: int | np.int64
    threads: int


@typed_intrinsic
def _fetch_and_add(_: Any, counter: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter, amount = args
        return builder.atomic_rmw("add", counter, amount, "acq_rel")

    return types.int64(counter, types.int64), emit


@typed_intrinsic
def _load_acquire(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8, typ=I64)

    return types.int64(counter), emit


@typed_intrinsic
def _sleep_briefly(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "usleep", I32, I32(1))

    return types.int32(), emit


@routine
def new_counters(phases: int, threads: int) -> np.ndarray:
    """Allocate, for each phase, counts of the tasks taken from each thread's share, and one of the tasks done."""
    return np.zeros(phases * (threads + 1) * _SPACING, np.int64)


@routine
def next_task(team: Team, tasks: int) -> int:
    """Take a task that no thread has taken yet, or return -1."""
    for turn in range(team.threads):
        owner = (team.thread + turn) % team.threads
        first = tasks * owner // team.threads
        end = tasks * (owner + 1) // team.threads
        taken = at(team.counters, owner * _SPACING)
        if _load_acquire(taken) < end - first:
            task = first + _fetch_and_add(taken, 1)
            if task < end:
                return task
    return -1


@routine
def sequence_of(task: int, task_starts: np.ndarray) -> int:
    """Return the sequence that a task belongs to. task_starts: [sequences + 1]."""
    sequence = 0
    while task >= task_starts[sequence + 1]:
        sequence += 1
    return sequence


@routine
def end_phase(team: Team, done: int, tasks: int) -> Team:
    """Report this thread's tasks, and wait for the rest. A long wait is slept, to free a core for the straggler."""
    total = at(team.counters, team.threads * _SPACING)
    if done:
        _fetch_and_add(total, done)
    spins = 0
    while _load_acquire(total) != tasks:
        spins += 1
        if spins > _SPINS:
            _sleep_briefly()
    return Team(at(total, _SPACING), team.thread, team.threads)


@routine
def phase_result(team: Team) -> Pointer:
    """Return a word in which a task of the current phase may leave a number, for all threads to read after the phase.

    A later phase's number of tasks may depend on this, but not on a workspace: by the time that a late thread read
    that, the others might have used it again.
    """
    return at(team.counters, team.threads * _SPACING + 1)


@routine
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
