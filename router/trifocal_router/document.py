"""A PDF or a TIFF that intake has opened, and one of its pages."""

import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class SpooledFile:
    """Bytes in a temporary file that has no name, and so is gone with this object or with the process."""

    def __init__(self, content: bytes) -> None:
        self.size = len(content)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.file.write(content)
        self.file.flush()


@dataclass(frozen=True, eq=False)
class Pdf:
    """A PDF whose pages have been counted. Any number of prompts may share it."""

    content: bytes | Path | SpooledFile = field(repr=False)
    digest: bytes  # SHA-256 of the file
    page_count: int


@dataclass(frozen=True, eq=False)
class Tiff:
    """A TIFF whose pages have been found. Any number of prompts may share it."""

    content: bytes | Path = field(repr=False)
    digest: bytes  # SHA-256 of the file
    directories: Sequence[int]  # where in the file each page's tags are

    @property
    def page_count(self) -> int:
        return len(self.directories)


Document = Pdf | Tiff


def has_pages(document: Document | None) -> bool:
    """Return whether a file is spoken of by its pages. A TIFF that has only one is a picture like any other."""
    return isinstance(document, Pdf) or (document is not None and document.page_count > 1)


def held_bytes(document: Document) -> int:
    """Return what an open document takes of memory or of temporary files."""
    if isinstance(document.content, SpooledFile):
        return document.content.size
    return len(document.content) if isinstance(document.content, bytes) else 0


class Page(NamedTuple):
    """What an image of a prompt is made from, once a document has been replaced by its pages."""

    document: Document
    number: int  # from 1
    is_first: bool  # of those that one part of the request stands for
