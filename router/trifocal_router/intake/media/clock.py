"""The limit on the time that a prompt's images and videos take to decode."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from trifocal_models.processor import UnusableMediaError
from trifocal_router.document import Page, has_pages
from trifocal_router.errors import InvalidRequestError
from trifocal_router.request import MediaItem


class Subject(NamedTuple):
    """An image, a page or a video, with the number by which error messages know it."""

    item: MediaItem
    number: int  # of its part among the request's of that kind, counted from 1. A document's pages share one.

    @classmethod
    def of_each(cls, media: Sequence[MediaItem]) -> "list[Subject]":
        counts: Counter[str] = Counter()
        subjects = []
        for item in media:
            if not isinstance(item.source, Page) or item.source.is_first:
                counts[item.kind] += 1
            subjects.append(cls(item, counts[item.kind]))
        return subjects


def refusal(subject: Subject, reason: str) -> InvalidRequestError:
    """Return the error that refuses a prompt for one of its images or videos, and says which."""
    kind = subject.item.kind
    source = subject.item.source
    page = f", page {source.number}" if isinstance(source, Page) and has_pages(source.document) else ""
    return InvalidRequestError(f"invalid {kind}: {kind} {subject.number}{page}: {reason}")


class DecodeClock:
    """Counts the time that a prompt's media are worked on, which is not that of waiting for their turns.

    A thread cannot be cancelled, so `check` also stops one whose request has been `abandoned`.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds_left = float(seconds)  # when the latest block began
        self.abandoned = threading.Event()
        self._limit = seconds
        self._optional_seconds_left = float(seconds)
        self._deadline = 0.0

    @contextmanager
    def running(self, subject: Subject) -> Iterator[None]:
        """Count the block's time. A refusal in it is made to say which image or video it was about."""
        self._deadline = time.monotonic() + self.seconds_left
        try:
            self.check()
            yield
        except UnusableMediaError as error:
            raise refusal(subject, str(error)) from error
        self.seconds_left = self._deadline - time.monotonic()

    @contextmanager
    def optional_work(self) -> Iterator[float]:
        """Inside `running`, count a block that the prompt can do without against an allowance of its own.

        Yields the seconds that are left of that allowance.
        """
        started = time.monotonic()
        yield self._optional_seconds_left
        seconds = time.monotonic() - started
        self._optional_seconds_left -= seconds
        self._deadline += seconds

    def check(self) -> None:
        if time.monotonic() > self._deadline or self.abandoned.is_set():
            raise self.timeout_error()

    def timeout_error(self) -> UnusableMediaError:
        return UnusableMediaError(f"decoding took more than {self._limit} s (--decode-timeout)")
