"""Which of a document's pages a part of a request stands for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

from trifocal_models.processor import UnusableMediaError
from trifocal_router.errors import InvalidRequestError

_MAX_SPANS = 4096
_SPAN = re.compile(r" {0,9}([0-9]{1,9}) {0,9}(?:(-) {0,9}([0-9]{1,9})? {0,9})?")
_FRAGMENT = re.compile(r"#(?:[^#]*&)?page=([1-9][0-9]{0,8})(?:&[^#]*)?\Z")  # among RFC 8118's other parameters
_FRAGMENT_CHARACTERS = 256  # that are searched, at the end of what may be a huge data URI


class _Span(NamedTuple):
    first: int
    last: int | None  # None for the document's last page


@dataclass(frozen=True)
class PageChoice:
    """Pages, counted from 1, in the order in which they were named."""

    spans: tuple[_Span, ...]
    only_for_documents: bool = False  # a picture ignores it, and is not taken as a document of one page

    @classmethod
    def read(cls, given: Any) -> Self:
        """Read a request's `pages`: a number, a list of numbers, or a string such as "1-3,7,10-"."""
        if isinstance(given, str):
            listed: Sequence[Any] = given.split(",", _MAX_SPANS)
        else:
            listed = given if isinstance(given, list | tuple | range) else [given]
        if len(listed) > _MAX_SPANS:
            raise InvalidRequestError(f'`pages` lists more than {_MAX_SPANS} pages; give ranges, such as "1-3,7,10-"')
        spans = [span for span in map(_read_span, listed) if span]
        if not spans or len(spans) < len(listed):
            raise InvalidRequestError(
                '`pages` must be a number from 1, a list of them, or a string such as "1-3,7,10-". '
                f"Given: {given!r:.60}"
            )
        return cls(tuple(spans))

    def among(self, page_count: int) -> list[range]:
        """Return the chosen pages of a document with so many, or raise if it lacks one."""
        highest = max(span.last or span.first for span in self.spans)
        if highest > page_count:
            pages = "1 page" if page_count == 1 else f"{page_count} pages"
            raise UnusableMediaError(f"it has {pages}, so there is no page {highest}")
        return [range(span.first, (span.last or page_count) + 1) for span in self.spans]


ALL_PAGES = PageChoice((_Span(1, None),))


def split_fragment(location: str) -> tuple[str, PageChoice | None]:
    """Return a URL or a path without its `#page=N`, and the page that this chooses."""
    fragment = _FRAGMENT.search(location, max(0, len(location) - _FRAGMENT_CHARACTERS))
    if not fragment:
        return location, None
    page = int(fragment[1])
    return location[: fragment.start()], PageChoice((_Span(page, page),), only_for_documents=True)


def _read_span(given: Any) -> _Span | None:
    if isinstance(given, Integral) and not isinstance(given, bool):
        span = _Span(int(given), int(given))
    elif isinstance(given, str) and (match := _SPAN.fullmatch(given)):
        first, dash, last = match.groups()
        span = _Span(int(first), None if dash and not last else int(last or first))
    else:
        return None
    is_ordered = span.last is None or span.first <= span.last
    return span if span.first >= 1 and is_ordered else None
