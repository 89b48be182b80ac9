"""The threads for whatever is too long for the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from trifocal_router.errors import UnavailableError
from trifocal_router.fairness.budget import Budget
from trifocal_router.fairness.ticket import Ticket
from trifocal_telemetry.cores import usable_cores
from trifocal_telemetry.heap import trim_heap

T = TypeVar("T")

_TEXT_SECONDS = 0.4  # of work that runs at once, beside one job of any length
_PIXELS_PER_WORKER = 32_000_000  # that are decoded at once, beside one image of any size
_JOBS_PER_BUDGET = 8  # and for each media worker; a smaller job takes this part of the budget all the same
_LONG_JOIN_BYTES = 4 << 20


class Workers:
    """Runs jobs on threads, each once a budget has room for its size. A small job thus never waits for a large one.

    There are two budgets, so that text does not wait behind a burst of photos.
    """

    def __init__(self) -> None:
        self.media_workers = max(1, min(8, usable_cores() // 2))
        self.text = Budget(_TEXT_SECONDS)
        self.images = Budget(_PIXELS_PER_WORKER * self.media_workers)
        self._threads = ThreadPoolExecutor(_JOBS_PER_BUDGET * (1 + self.media_workers), "worker")
        self._stop_reason = ""

    async def run(self, ticket: Ticket, seconds: float, job: Callable[[], T], holds_gil: bool = False) -> T:
        """Run a job on text or bytes, which will take roughly so long.

        A job that `holds_gil` stops the event loop too. If it is large, the next large one waits for as long again.
        """
        amount = max(seconds, _TEXT_SECONDS / _JOBS_PER_BUDGET)
        return await self._run(self.text, ticket, amount, job, rests=holds_gil and amount == seconds)

    async def decode(self, ticket: Ticket, pixels: int, job: Callable[[], T]) -> T:
        """Run a job that decodes or resizes images, and holds so many pixels at a time."""
        if pixels > self.images.capacity:
            job = partial(_then_trim, job)
        amount = max(pixels, _PIXELS_PER_WORKER / _JOBS_PER_BUDGET)
        return await self._run(self.images, ticket, amount, job, rests=False)

    def stop(self, reason: str) -> None:
        """Refuse further jobs with this reason. The threads end when this object does."""
        self._stop_reason = reason

    async def _run(self, budget: Budget, ticket: Ticket, amount: float, job: Callable[[], T], rests: bool) -> T:
        """A thread cannot be cancelled, so the job holds its part of the budget until it has really ended."""
        loop = asyncio.get_running_loop()
        account = budget.account(ticket)
        try:
            await account.take(amount)
            if self._stop_reason:
                raise UnavailableError(self._stop_reason)
            started = time.monotonic()
            future = self._threads.submit(job)
        except BaseException:
            account.close()
            raise

        def close_account(_: Future[T]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                if rests:
                    loop.call_soon_threadsafe(loop.call_later, time.monotonic() - started, account.close)
                else:
                    loop.call_soon_threadsafe(account.close)

        future.add_done_callback(close_account)
        return await asyncio.wrap_future(future)


async def join_bytes(chunks: list[bytes]) -> bytes:
    """Join what has been received. A long join needs a thread but no budget: it is quick, and releases the GIL."""
    if sum(map(len, chunks)) < _LONG_JOIN_BYTES:
        return b"".join(chunks)
    return await asyncio.to_thread(b"".join, chunks)


def _then_trim(job: Callable[[], T]) -> T:
    """Run a job that frees much memory. malloc would keep that for this thread, and the next may run on another."""
    try:
        return job()
    finally:
        trim_heap()
