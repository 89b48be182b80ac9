"""Keeps a URL's path and query as they are written, since a signature covers their very bytes."""

import re
import string
from urllib.parse import quote, urljoin, urlsplit

from yarl import URL

_LONE_PERCENT_SIGN = re.compile("%(?![0-9A-Fa-f]{2})")


def as_written(url: str) -> URL:
    """Return the URL to give to aiohttp, which would normalise a string's escapes and dot segments."""
    parts = urlsplit(url)
    origin = URL(f"{parts.scheme}://{parts.netloc}")  # whose name is put in lower case and in ASCII
    path = _escaped(_LONE_PERCENT_SIGN.sub("%25", parts.path)) or "/"
    if not parts.query and url.partition("#")[0].endswith("?"):
        path += "?"  # for which yarl has no other place
    return URL.build(
        scheme=origin.scheme,
        authority=origin.raw_authority,
        path=path,
        query_string=_escaped(parts.query),
        encoded=True,
    )


def redirected(url: str, location: str) -> str:
    """Return the URL that a redirect leads to. `urljoin` gets only relative paths, since it tidies what it joins."""
    base = urlsplit(url)
    if urlsplit(location).scheme:
        return location
    if location.startswith("//"):
        return f"{base.scheme}:{location}"
    if location.startswith("/"):
        return f"{base.scheme}://{base.netloc}{location}"
    return urljoin(url, location)


def _escaped(text: str) -> str:
    """Escape only what a request line cannot hold: spaces, control characters, and all that is not ASCII."""
    return quote(text, safe=string.punctuation, errors="surrogateescape")
