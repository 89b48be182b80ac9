"""The limit on the time that a prompt's images and videos take to decode."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trifocal_models.processor import UnusableMediaError
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.pieces import Marker


def refusal(marker: Marker, reason: str) -> InvalidRequestError:
    """Return the error that refuses a prompt for one of its images or videos, and says which."""
    kind = marker.item.kind
    return InvalidRequestError(f"invalid {kind}: {kind} {marker.number}: {reason}")


class DecodeClock:
    """Counts the time that a prompt's media are worked on, which is not that of waiting for their turns.

    A thread cannot be cancelled, so `check` also stops one whose request has been `abandoned`.
    """

    def __init__(self, seconds: int) -> None:
        self.seconds_left = float(seconds)  # when the latest block began
        self.abandoned = threading.Event()
        self._limit = seconds
        self._deadline = 0.0

    @contextmanager
    def running(self, marker: Marker) -> Iterator[None]:
        """Count the block's time. A refusal in it is made to say which image or video it was about."""
        self._deadline = time.monotonic() + self.seconds_left
        try:
            self.check()
            yield
        except UnusableMediaError as error:
            raise refusal(marker, str(error)) from error
        self.seconds_left = self._deadline - time.monotonic()

    def check(self) -> None:
        if time.monotonic() > self._deadline or self.abandoned.is_set():
            raise self.timeout_error()

    def timeout_error(self) -> UnusableMediaError:
        return UnusableMediaError(f"decoding took more than {self._limit} s (--decode-timeout)")
