"""Names the format of a file that cannot be read as an image."""

import re
from contextlib import suppress

HEAD_BYTES = 4096  # that a name is found from

# These come first: puremagic lacks them, or takes them for a kindred format.
_NAME_BY_PATTERN = {
    rb"....ftypcrx |IIRO|IIRS|MMOR|IIU\0": "a camera's RAW file",
    rb"(?i)(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)?<(!doctype html|html|head|body)": "an HTML page",
    rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg": "an SVG drawing",
    rb"PK\x03\x04": "a ZIP archive or an office document",
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "a JPEG 2000 image",
    rb"qoif": "a QOI image",
    rb"#\?(RADIANCE|RGBE)": "a Radiance HDR image",
}


def describe_format(head: bytes) -> str | None:
    """Return what a file with this start is, in words that can follow "it is", or None if that is not known."""
    import puremagic  # which takes a while, and is needed only for a refusal

    for pattern, name in _NAME_BY_PATTERN.items():
        if re.match(pattern, head, re.DOTALL):
            return name
    with suppress(puremagic.PureError, ValueError):
        for match in puremagic.magic_string(head):
            if match.mime_type.startswith("video/"):
                return f"a video ({match.mime_type}), and must be sent as one"
            if match.mime_type and match.offset >= 0:  # the others are obscure, or matched by the head's last bytes
                return f"of the type {match.mime_type} ({match.name})"
    return None
