"""The one thread that touches tensors."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_END = object()


class ModelThread:
    """Runs jobs in the order of their numbers, whatever order they arrive in.

    Inference mode belongs to a thread and does not survive an `await`, so it is entered here, once.
    """

    def __init__(self, first_number: int) -> None:
        self._next_number = first_number
        self._jobs: dict[int, Callable[[], None]] = {}
        self._arrived = threading.Condition()
        threading.Thread(target=self._run, name="model", daemon=True).start()

    @property
    def is_next_job_waiting(self) -> bool:
        """Whether the job after the one that is running has arrived."""
        return self._next_number in self._jobs

    async def stream(self, number: int, job: Callable[[], Iterator[T]]) -> AsyncIterator[T]:
        """Yield what the job yields, as it yields it. The model does not wait for the reader."""
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Any] = asyncio.Queue()

        def run() -> None:
            last: object = _END
            try:
                for result in job():
                    loop.call_soon_threadsafe(results.put_nowait, result)
            except Exception as error:
                last = error
            loop.call_soon_threadsafe(results.put_nowait, last)

        with self._arrived:
            if number < self._next_number or number in self._jobs:
                raise ValueError(f"call {number} has been made before")
            self._jobs[number] = run
            self._arrived.notify()
        while (result := await results.get()) is not _END:
            if isinstance(result, Exception):
                raise result
            yield result

    async def call(self, number: int, job: Callable[[], Iterator[T]]) -> T:
        """Return the result of a job that yields exactly one."""
        (result,) = [result async for result in self.stream(number, job)]
        return result

    def _run(self) -> None:
        with torch.inference_mode():
            while True:
                job = self._take_next()
                job()
                del job  # or it would keep its call, pixels included, until the next

    def _take_next(self) -> Callable[[], None]:
        with self._arrived:
            self._arrived.wait_for(lambda: self._next_number in self._jobs)
            job = self._jobs.pop(self._next_number)
            self._next_number += 1
            return job
