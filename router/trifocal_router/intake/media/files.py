"""A media file's content: its bytes, or in Python its path."""

import hashlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.data_uri import read_data_uri


class PixelKey(NamedTuple):
    """What a file's prepared pixels depend on."""

    file_digest: bytes  # SHA-256
    settings: tuple  # the request's
    cache_salt: bytes


def content_of(source: str | bytes | Path, check_time: Callable[[], None]) -> bytes | Path:
    """Return the content of a source that is no URL."""
    if isinstance(source, str):
        return read_data_uri(source, check_time)
    return source.absolute() if isinstance(source, Path) else source  # a worker process has its own working folder


def open_content(content: bytes | Path) -> BinaryIO:
    if isinstance(content, bytes):
        return io.BytesIO(content)
    try:
        return content.open("rb")
    except (OSError, ValueError) as error:
        raise UnusableMediaError(f"cannot read the file: {error}") from error


def digest_of(content: bytes | Path) -> bytes:
    if isinstance(content, bytes):  # which `file_digest` would copy
        return hashlib.sha256(content).digest()
    with open_content(content) as file:
        return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
