"""Tells documents from other files by their first bytes, without reading or decoding the rest."""

from contextlib import suppress
from enum import Enum
from pathlib import Path

from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.data_uri import read_head
from trifocal_router.intake.media.files import open_content
from trifocal_router.intake.media.images import is_picture, is_tiff
from trifocal_router.request import FileSource

_PDF_SIGNATURE = b"%PDF-"
_HEAD_BYTES = 1024 + len(_PDF_SIGNATURE)  # viewers let so much come before the signature


class DocumentFormat(Enum):
    PDF = "PDF"
    TIFF = "TIFF"


def format_of(source: FileSource) -> DocumentFormat | None:
    """Return a fetched file's format if it may have pages. One that cannot be read is refused later."""
    head = _head_of(source)
    if is_tiff(head):
        return DocumentFormat.TIFF
    if _PDF_SIGNATURE in head and not is_picture(head):  # whose metadata may speak of a PDF
        return DocumentFormat.PDF
    return None


def _head_of(source: FileSource) -> bytes:
    if isinstance(source, bytes):
        return source[:_HEAD_BYTES]
    with suppress(UnusableMediaError, OSError):
        if isinstance(source, Path):
            with open_content(source) as file:
                return file.read(_HEAD_BYTES)
        return read_head(source, _HEAD_BYTES)
    return b""
