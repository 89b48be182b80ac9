"""Reads the file in a data URI, or the files in vLLM's `video/jpeg` one, which lists a video's frames."""

import base64
import binascii
import io
import re
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

from trifocal_models.processor import UnusableMediaError

_HEADER = re.compile(r"\s{0,999}data:[^,]{0,9999};base64,", re.IGNORECASE)
_FRAME_LIST_TYPE = re.compile(r"\s{0,999}data:video/jpeg;", re.IGNORECASE)
_MAX_LISTED_FILES = 1 << 16
_CHUNK_CHARACTERS = 1 << 18  # at a time, since each step holds the GIL and makes a copy
_HEAD_CHARACTERS_PER_BYTE = 5  # enough for base64 whose every digit is percent-encoded
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_data_uri(uri: str, check_time: Callable[[], None]) -> bytes:
    return read_base64(uri, range(_data_start(uri), len(uri)), check_time)


def read_head(uri: str, size: int) -> bytes:
    """Return up to so many of the first bytes of a data URI's file."""
    start = _data_start(uri)
    text = uri[start : start + _HEAD_CHARACTERS_PER_BYTE * size]
    digits = unquote_to_bytes(text.encode(errors="replace")).translate(_FROM_URL_SAFE, delete=b" \t\r\n=")
    return _decode(digits[: min(len(digits) // 4, -(-size // 3)) * 4])[:size]


def is_frame_list(uri: str) -> bool:
    return bool(_FRAME_LIST_TYPE.match(uri))


def listed_files(uri: str, max_files: int | None) -> list[range]:
    """Return where in a data URI its first files are, which commas separate."""
    spans: list[range] = []
    start = _data_start(uri)
    while start < len(uri) and len(spans) != max_files:
        if len(spans) == _MAX_LISTED_FILES:
            raise UnusableMediaError(f"it lists more than {_MAX_LISTED_FILES:,} frames")
        comma = uri.find(",", start)
        spans.append(range(start, comma if comma >= 0 else len(uri)))
        start = spans[-1].stop + 1
    return spans


def read_base64(uri: str, span: range, check_time: Callable[[], None]) -> bytes:
    """People send base64 wrapped in lines, percent-encoded, without its padding, and in the URL-safe alphabet."""
    file = io.BytesIO()
    digits = b""  # that are not decoded yet
    start = span.start
    while start < span.stop:
        check_time()
        stop = min(start + _CHUNK_CHARACTERS, span.stop)
        if stop < span.stop and (escape := uri.find("%", stop - 2, stop)) >= 0:
            stop = escape
        chunk = unquote_to_bytes(uri[start:stop].encode(errors="replace"))
        digits += chunk.translate(_FROM_URL_SAFE, delete=b" \t\r\n")
        unpadded = digits.rstrip(b"=")
        if b"=" in unpadded:
            raise UnusableMediaError("its base64 encoding is invalid: it has data after its padding")
        whole = len(unpadded) // 4 * 4
        file.write(_decode(unpadded[:whole]))
        digits = digits[whole : len(unpadded) + 1]  # one sign of padding stays, so that digits after it are refused
        start = stop
    digits = digits.rstrip(b"=")
    file.write(_decode(digits + b"=" * (-len(digits) % 4)))
    return file.getvalue()


def _data_start(uri: str) -> int:
    header = _HEADER.match(uri)
    if not header:
        raise UnusableMediaError(
            f"it must be an http URL or a data URI such as data:image/png;base64,..., not {uri[:40]!r}"
        )
    return header.end()


def _decode(digits: bytes) -> bytes:
    try:
        return base64.b64decode(digits, validate=True)
    except binascii.Error as error:
        raise UnusableMediaError(f"its base64 encoding is invalid: {error}") from error
