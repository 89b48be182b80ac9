"""Carries tokens from the scheduler to the task that sends them to a client."""

import asyncio
from collections import deque

from trifocal_router.choice import Token

_TOKENS_PER_TURN = 32  # of the event loop, so that a reader that has fallen behind holds up no other


class TokenReader:
    """Holds the tokens of some generations until one task takes them. Each comes with its generation's index.

    That task alternates `wait` and `take` while the reader `has_more`. It does so for each token of each stream, which
    is why this is no asynchronous generator: every frame between a task and its future costs time.
    """

    __slots__ = ("_error", "_loop", "_open_generations", "_unread", "_waiter", "has_more")

    def __init__(self, generation_count: int) -> None:
        self.has_more = True
        self._open_generations = generation_count
        self._unread: deque[tuple[int, Token]] = deque()
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter = self._loop.create_future()

    # The generations' side.

    def add(self, index: int, token: Token) -> None:
        if self._error is None:
            self._unread.append((index, token))
            self._wake()

    def note_end(self, error: Exception | None) -> None:
        self._open_generations -= 1
        self._error = self._error or error
        self._wake()

    # The task's side.

    def wait(self) -> asyncio.Future[None]:
        """Return a future that is done when there is something to take, and not before the loop's next turn."""
        self._waiter = self._loop.create_future()
        if self._unread or self._error or not self._open_generations:
            self._loop.call_soon(self._wake)
        return self._waiter

    def take(self) -> list[tuple[int, Token]]:
        """Return the next tokens, if any. Raise a generation's error after the tokens that came before it."""
        unread = self._unread
        if self._error and not unread:
            raise self._error
        tokens: list[tuple[int, Token]] = []
        while unread and len(tokens) < _TOKENS_PER_TURN:
            tokens.append(unread.popleft())
        if not (self._open_generations or unread or self._error):
            self.has_more = False
        return tokens

    def _wake(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)
