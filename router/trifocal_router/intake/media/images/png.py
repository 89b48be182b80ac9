"""Opens a PNG. Pillow gets only the chunks of its pixels, since it refuses a file for large or damaged metadata."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from trifocal_router.intake.media.images.levels import Declared, Range
from trifocal_router.intake.media.images.samples import DECLARED_KEY, DeferredImage, image_of_samples

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PIXEL_CHUNKS = b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"
_TEXT_CHUNKS = b"tEXt", b"zTXt", b"iTXt"
_ORIENTING_KEYWORDS = b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"  # of texts with an orientation
_MAX_CHUNKS = 1 << 20  # which bounds the time to read them
_MAX_TEXT_BYTES = 1 << 22  # that are read of each
_MAX_USED_BITS = 14  # a picture that was scaled to 16 bits, as the standard asks, may well fit in 15
_GREY, _RGB, _GREY_AND_ALPHA, _RGBA = 0, 2, 4, 6  # colour types


def open_png(file: BinaryIO) -> Image.Image:
    file.seek(0)
    pixel_chunks = io.BytesIO()
    pixel_chunks.write(SIGNATURE)
    metadata: dict[bytes, tuple[bytes, memoryview]] = {}  # a chunk's kind and data, by its kind or its keyword
    for kind, chunk in _chunks(file.read()):
        data = chunk[8:-4]
        if kind in _PIXEL_CHUNKS:
            pixel_chunks.write(chunk)
        elif kind in (b"sBIT", b"eXIf"):
            metadata[kind] = kind, data
        elif kind in _TEXT_CHUNKS and (keyword := bytes(data[:80]).partition(b"\0")[0]) in _ORIENTING_KEYWORDS:
            metadata[keyword] = kind, data[len(keyword) + 1 :]
    content = pixel_chunks.getvalue()
    image = Image.open(io.BytesIO(content), formats=["PNG"])
    orienting = _orienting_info(metadata)
    image.info |= orienting

    depth, colour_type = content[24:26]
    used_bits = metadata[b"sBIT"][1][0] if b"sBIT" in metadata and metadata[b"sBIT"][1] else depth
    declared = Declared(used=Range(0, 2**used_bits - 1) if 0 < used_bits <= _MAX_USED_BITS else None)
    clear = image.info.get("transparency")
    if colour_type == _GREY and depth in (2, 4) and clear is not None and clear < 2**depth:
        image.info["transparency"] = clear * 255 // (2**depth - 1)  # as Pillow scales the pixels
    elif depth == 16 and colour_type == _GREY:
        image.info[DECLARED_KEY] = declared
    elif depth == 16 and (declared.used or clear is not None):
        return DeferredImage(
            image.size, 8 * image.width * image.height, lambda: _decode_deep(content, declared, clear, orienting)
        )
    return image


def _chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's kind, and the whole chunk: its length, kind, data and checksum."""
    view = memoryview(content)
    start = len(SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        if start + 8 > len(content):
            return
        length, kind = struct.unpack_from(">I4s", content, start)
        yield kind, view[start : start + length + 12]
        if kind == b"IEND":
            return
        start += length + 12
    raise ValueError(f"it has more than {_MAX_CHUNKS:,} chunks")


def _orienting_info(metadata: dict[bytes, tuple[bytes, memoryview]]) -> dict[Any, Any]:
    """Return the entries of `info` in which Pillow looks for the orientation."""
    info: dict[str, bytes | str] = {}
    for name, (kind, data) in metadata.items():
        with suppress(zlib.error, ValueError, IndexError):
            if name == b"eXIf":
                info["exif"] = bytes(data[:_MAX_TEXT_BYTES])
            elif name == b"exif":
                info["exif"] = _text(kind, data)
            elif name in _ORIENTING_KEYWORDS:
                info[name.decode()] = _text(kind, data).decode("latin-1")
    return info


def _text(kind: bytes, after_keyword: memoryview) -> bytes:
    """Return the start of a text chunk's text."""
    text = bytes(after_keyword[:_MAX_TEXT_BYTES])
    is_compressed = kind == b"zTXt"
    if kind == b"zTXt":
        text = text[1:]
    elif kind == b"iTXt":
        is_compressed = bool(text[0])
        _language, _translated_keyword, text = text[2:].split(b"\0", 2)
    return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if is_compressed else text


def _decode_deep(content: bytes, declared: Declared, clear: Any, info: dict[Any, Any]) -> Image.Image:
    """Decode 16-bit colour, or grey with alpha, of which Pillow alone keeps only the high bytes."""
    colour_type = content[25]
    if colour_type == _GREY_AND_ALPHA:
        samples = _unpacked(content, "RGBA").view(">u2")[..., [0, 0, 0, 1]]
    else:
        mode = "RGBA" if colour_type == _RGBA else "RGB"
        samples = _unpacked(content, f"{mode};16B").astype(np.uint16)
        samples <<= 8
        samples |= _unpacked(content, f"{mode};16L")
    if clear is not None:
        alpha = (samples != np.array(clear, np.uint16)).any(axis=2, keepdims=True) * np.uint16(65535)
    else:
        alpha = None if colour_type == _RGB else samples[..., 3:]
    image = image_of_samples(samples[..., :3], declared, alpha)
    image.info |= info
    return image


def _unpacked(content: bytes, raw_mode: str) -> np.ndarray:
    """Decode a PNG as if its rows had another of Pillow's raw modes, with as many bytes for a pixel."""
    image = Image.open(io.BytesIO(content), formats=["PNG"])
    image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
    return np.asarray(image)
