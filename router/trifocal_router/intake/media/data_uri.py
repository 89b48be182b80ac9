"""Reads the file in a data URI."""

import base64
import binascii
import io
import re
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

from trifocal_models.processor import UnusableMediaError

_HEADER = re.compile(r"\s{0,999}data:[^,]{0,9999};base64,", re.IGNORECASE)
_CHUNK_CHARACTERS = 1 << 18  # at a time, since each step holds the GIL and makes a copy
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_data_uri(uri: str, check_time: Callable[[], None]) -> bytes:
    """People send base64 wrapped in lines, percent-encoded, without its padding, and in the URL-safe alphabet."""
    header = _HEADER.match(uri)
    if not header:
        raise UnusableMediaError(
            f"it must be an http URL or a data URI such as data:image/png;base64,..., not {uri[:40]!r}"
        )
    file = io.BytesIO()
    digits = b""  # that are not decoded yet
    start = header.end()
    while start < len(uri):
        check_time()
        stop = start + _CHUNK_CHARACTERS
        if (escape := uri.find("%", stop - 2, stop)) >= 0:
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


def _decode(digits: bytes) -> bytes:
    try:
        return base64.b64decode(digits, validate=True)
    except binascii.Error as error:
        raise UnusableMediaError(f"its base64 encoding is invalid: {error}") from error
