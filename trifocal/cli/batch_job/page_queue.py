"""The documents that a job has open, and the requests for their pages."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from trifocal.cli.batch_job.entries import EntryId

T = TypeVar("T")


@dataclass
class _OpenDocument:
    fetched_bytes: int
    pages_left: int  # that have no line yet


class PageQueue(Generic[T]):
    """Yields each page's request when there is room for it, and bounds the fetched bytes that open documents hold.

    A document that finds no room is dropped. Its entry is asked again later, one such entry at a time.
    """

    def __init__(self, max_fetched_bytes: int) -> None:
        self._max_fetched_bytes = max_fetched_bytes
        self._requests: deque[Iterator[T]] = deque()
        self._open: dict[EntryId, _OpenDocument] = {}
        self._postponed: deque[tuple[EntryId, T]] = deque()
        self._asked_again: EntryId | None = None

    def __iter__(self) -> Iterator[T]:
        while self._requests:
            if request := next(self._requests[0], None):
                yield request
            else:
                self._requests.popleft()
        if self._postponed and self._asked_again is None and self._fetched_bytes() <= self._max_fetched_bytes // 2:
            self._asked_again, request = self._postponed.popleft()
            yield request

    def has_room(self, entry_id: EntryId, fetched_bytes: int) -> bool:
        held = self._fetched_bytes()
        if not fetched_bytes or not held or entry_id == self._asked_again:
            return True
        return held + fetched_bytes <= self._max_fetched_bytes

    def add(self, entry_id: EntryId, requests: Iterator[T], page_count: int, fetched_bytes: int) -> None:
        if page_count:
            self._requests.append(requests)
            self._open[entry_id] = _OpenDocument(fetched_bytes, page_count)

    def postpone(self, entry_id: EntryId, request: T) -> None:
        self._postponed.append((entry_id, request))

    def note_entry_done(self, entry_id: EntryId) -> None:
        """Note that the request for an entry as a whole has ended, in whatever way."""
        if entry_id == self._asked_again:
            self._asked_again = None

    def note_page_done(self, entry_id: EntryId) -> None:
        document = self._open[entry_id]
        document.pages_left -= 1
        if not document.pages_left:
            del self._open[entry_id]

    def _fetched_bytes(self) -> int:
        return sum(document.fetched_bytes for document in self._open.values())
