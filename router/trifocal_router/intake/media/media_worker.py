"""Runs a native decoder in a worker process, within a budget of memory.

A header does not tell what a decoder will take: a video of 100 KB can have it hold 16 frames of any size, and a PDF's
page may hold anything. So a job is first given little memory, and starts again with more if that is not enough.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar

from trifocal_models.processor import Processor, UnusableMediaError
from trifocal_router.errors import UnavailableError
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.media.clock import DecodeClock, Subject, refusal
from trifocal_router.worker_process import (
    JobCrashedError,
    JobLimits,
    JobMemoryError,
    JobRaisedError,
    JobTimeoutError,
    WorkerProcess,
    WorkerUnavailableError,
)
from trifocal_telemetry.cores import usable_cores

T = TypeVar("T")

_MEMORY_SHARES = 1 / 8, 1 / 4, 1  # of the most that a job may take, for each attempt
_BUDGET_SHARE = 1 / 2  # of the same, for each media worker


class Allowance(NamedTuple):
    """What one attempt at a job may use, within the time that its request has left."""

    memory_bytes: int
    cpu_seconds: float = math.inf

    def plus(self, memory_bytes: int) -> "Allowance":
        return self._replace(memory_bytes=self.memory_bytes + memory_bytes)


class AllowanceError(Exception):
    """An attempt needed more than its allowance."""


class MediaWorker:
    """Owns the worker process for one kind of file, and the budget of the memory that its jobs take."""

    memory_flag: ClassVar[str]  # that sets the most memory for a job
    # A job that takes longer goes on to a larger share, so that slow jobs cannot fill the room that quick ones need.
    first_cpu_seconds: ClassVar[float] = math.inf

    def __init__(
        self, reader: Callable[..., Callable], processor: Processor | None, memory_bytes: int, media_workers: int
    ) -> None:
        """`reader(processor)` gives the function that does a job, and returns a result or an `UnusableMediaError`."""
        self.memory = Budget(_BUDGET_SHARE * memory_bytes * media_workers)
        self._memory_bytes = memory_bytes
        self._stop_reason = ""
        self._worker: WorkerProcess[Any, Any] = WorkerProcess(reader, lambda: (processor,))

    def stop(self, reason: str) -> None:
        """End the worker process. The jobs in it, and any later ones, fail with this reason."""
        self._stop_reason = reason
        self._worker.close()

    async def _with_growing_allowance(
        self, attempt: Callable[[Allowance], Awaitable[T]], ticket: Ticket, clock: DecodeClock, subject: Subject
    ) -> T:
        """Call `attempt` with more and more bytes from the budget, until they are enough."""
        cpu_seconds = self.first_cpu_seconds
        for share in _MEMORY_SHARES:
            memory_bytes = int(share * self._memory_bytes)
            with self.memory.account(ticket) as turn:
                await turn.take(memory_bytes)
                with suppress(AllowanceError), clock.running(subject):  # a discarded attempt's time is not counted
                    return await attempt(Allowance(memory_bytes, cpu_seconds))
            cpu_seconds = math.inf
        raise refusal(subject, f"decoding it takes more than {self._memory_bytes >> 20} MiB ({self.memory_flag})")

    async def _run(self, job: Any, allowance: Allowance, clock: DecodeClock, stdin: BinaryIO | None = None) -> Any:
        seconds = clock.seconds_left
        cpu_seconds = min(allowance.cpu_seconds, seconds * usable_cores())
        limits = JobLimits(cpu_seconds, allowance.memory_bytes, wall_seconds=seconds)
        try:
            outcome = await self._worker.run(job, limits, stdin)
        except JobMemoryError:
            raise AllowanceError from None
        except JobTimeoutError:
            if allowance.cpu_seconds < seconds:
                clock.check()
                raise AllowanceError from None
            raise clock.timeout_error() from None
        except (JobCrashedError, JobRaisedError) as error:
            raise UnusableMediaError(f"it cannot be decoded: {error}") from error
        except WorkerUnavailableError as error:
            raise UnavailableError(self._stop_reason or f"the file could not be decoded: {error}") from error
        if isinstance(outcome, UnusableMediaError):
            raise outcome
        return outcome
