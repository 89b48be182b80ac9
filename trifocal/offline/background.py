"""An engine for callers that are not asynchronous, or whose event loop is their own."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, TypeVar

from trifocal.runtime.launcher import launch, resolve
from trifocal_router.engine import Engine
from trifocal_router.errors import UnavailableError
from trifocal_router.generation import Generation
from trifocal_router.options import Options
from trifocal_router.request import Request

T = TypeVar("T")
_THREAD_NAME = "trifocal"


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole process: gRPC's asyncio layer does not work well across several."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


class BackgroundEngine:
    """Where HTTP would answer 429, this waits."""

    def __init__(self, options: Options) -> None:
        self._stack = AsyncExitStack()
        self._slots = asyncio.Semaphore(options.max_concurrent_requests)
        self._closed = False
        starting = in_background(self._stack.enter_async_context(launch(*resolve(options))))
        try:
            self.engine: Engine = starting.result()[0]
        finally:
            starting.cancel()  # if the wait was interrupted

    def submit(self, request: Request, on_token: Callable[[Generation], None] | None = None) -> Future[Generation]:
        """Cancelling the future cancels the request. `on_token` is called on the engine's thread."""
        if self._closed:
            raise UnavailableError("the engine has been closed")
        return in_background(self._run(request, on_token))

    def as_completed(self, jobs: Iterable[tuple[T, Request]]) -> Generator[tuple[T, Future[Generation]], None, None]:
        """Run labelled requests, taking from `jobs` only as many as can run. Closing the iterator cancels the rest."""
        jobs = iter(jobs)
        pending: dict[Future[Generation], T] = {}
        try:
            while True:
                for label, request in itertools.islice(jobs, self.engine.max_concurrent_requests - len(pending)):
                    pending[self.submit(request)] = label
                if not pending:
                    return
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    yield pending.pop(future), future
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        self._closed = True
        closing = in_background(self._stack.aclose())
        if threading.current_thread().name != _THREAD_NAME:  # where the garbage collector may call this
            closing.result()

    async def _run(self, request: Request, on_token: Callable[[Generation], None] | None) -> Generation:
        async with self._slots:
            generation = await self.engine.start(request)
            try:
                async for _ in generation:
                    if on_token:
                        on_token(generation)
            finally:
                generation.end()
        return generation
