"""Opens a document once for a row of prompts that each take some of its pages."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trifocal_router.document import Document
from trifocal_router.errors import InvalidRequestError, OriginError
from trifocal_router.request import FileSource, ImageItem, InputPrompt, MediaItem


class SharedDocuments:
    """Keeps a prompt's documents open for the next, so that a prompt for each page does not read the file anew."""

    def __init__(self, open_document: Callable[[FileSource], Document | None]) -> None:
        self._open_document = open_document
        self._latest: dict[Hashable, Document | None] = {}  # the previous prompt's files, and those that are open

    def share(self, prompt: InputPrompt) -> InputPrompt:
        """Return the prompt with an open document in place of each file that the one before also chose pages from."""
        earlier = self._latest
        self._latest = {}

        def shared(item: MediaItem) -> MediaItem:
            if not (isinstance(item, ImageItem) and item.pages and isinstance(item.source, FileSource)):
                return item
            key = _identity(item.source)
            document = self._latest.get(key) or earlier.get(key)
            if document is None and key in earlier:
                with suppress(InvalidRequestError, OriginError):  # intake will say so, with the image's number
                    document = self._open_document(item.source)
            self._latest[key] = document
            return replace(item, source=document) if document else item

        return replace(prompt, media=[shared(item) for item in prompt.media])


def _identity(source: FileSource) -> Hashable:
    """Return what is equal for equal files. Python keeps the hash of a string or of bytes, so they cost little."""
    if isinstance(source, Path):
        with suppress(OSError, ValueError):
            status = source.stat()
            return source, status.st_ino, status.st_size, status.st_mtime_ns
    return source
