"""Copies of the images, arrays and files that a caller hands over, which it may change before intake reads them.

A generator over a TIFF's pages, or over a camera's frames, yields the same object again and again.
"""

import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.media.images import FORMATS, copy_image, first_image_only
from trifocal_router.request import InputPrompt, map_sources

T = TypeVar("T")

_MAX_COPIED_FILE_BYTES = 32 << 20  # a larger file, such as a film, is read where it is

# By the id of the original. Many prompts about one image then share one copy, for as long as it stays the same.
_latest_copies: WeakValueDictionary[int, Any] = WeakValueDictionary()
_lock = threading.Lock()


def snapshot_array(array: np.ndarray) -> np.ndarray:
    return _shared(array, array.copy(), np.array_equal)


def snapshot_image(image: Image.Image) -> Image.Image:
    try:
        copy = copy_image(image)
    except Exception as error:  # a damaged or closed file can make a decoder raise anything
        raise InvalidRequestError(f"invalid image: it cannot be decoded, or its file is closed: {error!r}") from error
    return _shared(image, copy, operator.eq)


class FileSnapshots:
    """Reads the files of one call's prompts. Prompts in a row about the same file share its content."""

    def __init__(self) -> None:
        self._latest: dict[Path, bytes] = {}

    def read_files(self, prompt: InputPrompt) -> InputPrompt:
        earlier = self._latest
        self._latest = {}

        def read(source: Any) -> Any:
            content = _small_file(source) if isinstance(source, Path) else None
            if content is None:
                return source
            self._latest[source] = earlier[source] if earlier.get(source) == content else content
            return self._latest[source]

        return map_sources(prompt, read)


def _small_file(path: Path) -> bytes | None:
    """Return a file's content, or None if it is large or cannot be read. Any error is left to intake."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _MAX_COPIED_FILE_BYTES:
            return path.read_bytes()
    return None


def undecoded_file(image: Image.Image) -> bytes | None:
    """Return the content of the file behind an image that is opened but not decoded, or else None.

    To decode the caller's object would leave its pixels in their list, and 10,000 photos would not fit in memory.
    """
    file = getattr(image, "fp", None)
    if file is None or getattr(file, "closed", False) or image.format not in [*FORMATS, "MPO"]:
        return None
    is_undecoded = getattr(image, "tile", None) or image.format in ("WEBP", "AVIF")
    if not is_undecoded or image.tell() != 0 or getattr(image, "decoderconfig", None):  # a later frame, or a draft
        return None
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return first_image_only(content) if image.format == "TIFF" else content  # a PIL image is never a document


def _shared(original: Any, copy: T, are_equal: Callable[[T, T], bool]) -> T:
    with _lock:
        earlier = _latest_copies.get(id(original))
        if type(earlier) is type(copy) and are_equal(earlier, copy):
            return earlier
        _latest_copies[id(original)] = copy
    return copy
