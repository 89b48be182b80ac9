"""Opens a JPEG. Pillow gets only the metadata that bear on the pixels, since it refuses a file for damage in others."""

import io
import re
from typing import BinaryIO

from PIL import Image

SIGNATURE = b"\xff\xd8\xff"
_START_OF_SCAN = b"\xff\xda"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]..", re.DOTALL)  # with its segment's length
_FIRST_METADATA_MARKER = 0xE0  # APP0. The others up to COM are metadata too.
_MIN_COLOUR_SEGMENT_BYTES = {b"JFIF\0": 14, b"Adobe": 12, b"ICC_PROFILE\0": 14}
_MAX_SEGMENTS = 1 << 16  # before the pixels, which bounds the time to read them
_EXIF = b"Exif\0\0"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"


def open_jpeg(file: BinaryIO) -> Image.Image:
    file.seek(0)
    content = file.read()
    kept = io.BytesIO()
    kept.write(content[:2])
    exif = io.BytesIO()
    xmp = b""
    position = 2
    for _ in range(_MAX_SEGMENTS):
        marker = _MARKER.search(content, position)
        if not marker or marker[0].startswith(_START_OF_SCAN):
            break
        position = marker.end() + max(0, int.from_bytes(marker[0][2:]) - 2)
        data = content[marker.end() : position]
        if marker[0][1] < _FIRST_METADATA_MARKER or _describes_colour(data):
            kept.write(marker[0] + data)
        elif data.startswith(_EXIF):
            exif.write(data.removeprefix(_EXIF))
        elif data.startswith(_XMP):
            xmp = data.removeprefix(_XMP)
    else:
        raise ValueError(f"it has more than {_MAX_SEGMENTS:,} segments")
    kept.write(memoryview(content)[position:])
    image = Image.open(kept, formats=["JPEG"])
    image.info |= {"exif": exif.getvalue(), "xmp": xmp}
    return image


def _describes_colour(data: bytes) -> bool:
    return any(data.startswith(name) and len(data) >= size for name, size in _MIN_COLOUR_SEGMENT_BYTES.items())
