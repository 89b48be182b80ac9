"""The lines that a job's output is to have: one for each entry, or for each of its pages if it is a document."""

import re
from collections.abc import Collection, Container, Iterator
from typing import Any, NamedTuple

from trifocal.cli.batch_job.entries import EntryId

_PAGE_ID = re.compile(r"(.*)#page=[0-9]+", re.DOTALL)


class Line(NamedTuple):
    """What one line of the output is about."""

    id: EntryId
    document: EntryId | None = None  # the id of a page's entry
    page: int | None = None
    page_count: int | None = None  # of the whole document

    def fields(self) -> dict[str, Any]:
        return self._asdict() if self.page else {"id": self.id}


class _Pages(NamedTuple):
    numbers: list[int]
    page_count: int


class Lines:
    """Knows the id of every line. An entry has one until it turns out to be a document."""

    def __init__(self, entry_ids: Collection[EntryId], done_ids: Container[EntryId]) -> None:
        """`done_ids` are those that need no new line. They are read when asked for, so they may grow."""
        self.ids = set(entry_ids)
        self._done_ids = done_ids
        self._stems = _spare_stems(entry_ids)
        self._documents: dict[EntryId, _Pages] = {}

    def set_pages(self, entry_id: EntryId, numbers: list[int], page_count: int) -> None:
        self.ids.difference_update(line.id for line in self._lines_of(entry_id))
        self._documents[entry_id] = _Pages(numbers, page_count)
        self.ids.update(line.id for line in self._lines_of(entry_id))

    def missing(self, entry_id: EntryId) -> list[Line]:
        return [line for line in self._lines_of(entry_id) if line.id not in self._done_ids]

    def _lines_of(self, entry_id: EntryId) -> Iterator[Line]:
        if entry_id not in self._documents:
            yield Line(entry_id)
            return
        numbers, page_count = self._documents[entry_id]
        stem = self._stems.get(entry_id, entry_id)
        for number in numbers:
            is_older_line = number == 1 and entry_id in self._done_ids  # from when a TIFF was only its first page
            yield Line(entry_id if is_older_line else f"{stem}#page={number}", entry_id, number, page_count)


def _spare_stems(entry_ids: Collection[EntryId]) -> dict[EntryId, str]:
    """Return what to put before `#page=N` for the entries whose own id would give a page another line's id."""
    page_like = {match[1] for entry_id in entry_ids if (match := _PAGE_ID.fullmatch(str(entry_id)))}
    clashing = [
        entry_id
        for entry_id in entry_ids
        if str(entry_id) in page_like or (not isinstance(entry_id, str) and str(entry_id) in entry_ids)
    ]
    stems: dict[EntryId, str] = {}
    taken = set(page_like)
    for entry_id in sorted(clashing, key=repr):
        stem = f"{entry_id}#"
        while stem in taken or stem in entry_ids:
            stem += "#"
        taken.add(stem)
        stems[entry_id] = stem
    return stems
