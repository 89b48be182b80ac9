"""Writes the TIFFs and PNGs that Pillow cannot."""

import struct
import zlib

import numpy as np

_TIFF_TYPES = {"u1": 1, "u2": 3, "u4": 4, "i2": 8, "i4": 9, "f4": 11, "f8": 12}


def tiff_file(samples, bits=None, order="<", deflate=False, predictor=1, planar=False, tile=None, tags=None, after=b""):
    """Return a TIFF of an array [height, width] or [height, width, channels]. `tags` override the usual ones.

    `after` is a TIFF from this function, in the same byte order, to which the array is added as another page.
    """
    start = len(after) or 8
    samples = np.atleast_3d(samples)
    height, width, channels = samples.shape
    bits = bits or 8 * samples.itemsize
    rows, columns = (tile, tile) if tile else (10, width)
    if tile:
        samples = np.pad(samples, [(0, -height % tile), (0, -width % tile), (0, 0)])
    segments = [
        _stored(plane[top : top + rows, left : left + columns], bits, order, predictor)
        for plane in (np.split(samples, channels, axis=2) if planar else [samples])
        for top in range(0, height, rows)
        for left in range(0, width, columns)
    ]
    if deflate:
        segments = [zlib.compress(segment) for segment in segments]
    sizes = np.uint32([len(segment) for segment in segments])
    offsets = np.uint32(start + sizes.cumsum() - sizes)
    usual = {256: width, 257: height, 258: [bits] * channels, 259: 8 if deflate else 1, 262: 2 if channels > 2 else 1}
    usual |= {277: channels, 284: 1 + planar, 317: predictor, 339: ["uif".index(samples.dtype.kind) + 1] * channels}
    usual |= {322: tile, 323: tile, 324: offsets, 325: sizes} if tile else {273: offsets, 278: rows, 279: sizes}

    body = b"".join(segments)
    entries = []
    for tag, value in sorted((usual | (tags or {})).items()):
        values = np.atleast_1d(value if isinstance(value, np.ndarray | np.generic) else np.uint16(value))
        data = values.astype(values.dtype.newbyteorder(order)).tobytes()
        field = data if len(data) <= 4 else struct.pack(f"{order}I", start + len(body))
        body += data
        entries.append(struct.pack(f"{order}HHI4s", tag, _TIFF_TYPES[values.dtype.str[1:]], len(values), field))
    before_pointer = after[:-4] or (b"II" if order == "<" else b"MM") + struct.pack(f"{order}H", 42)
    pointer = struct.pack(f"{order}I", start + len(body))
    return before_pointer + pointer + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def _stored(segment, bits, order, predictor):
    rows, _, channels = segment.shape
    if bits % 8:
        return packed(segment, bits).tobytes()
    if predictor == 3:
        by_sample = segment.astype(segment.dtype.newbyteorder(">")).view(np.uint8).reshape(rows, -1, segment.itemsize)
        segment = by_sample.transpose(0, 2, 1).reshape(rows, -1, channels)
    if predictor > 1:
        segment = np.diff(segment, axis=1, prepend=segment.dtype.type(0))
    return segment.astype(segment.dtype.newbyteorder(order)).tobytes()


def packed(samples, bits):
    """Return each row's samples as bytes, with so many bits for each and the highest first."""
    digits = samples[..., None] >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(samples), -1), axis=1)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_file(samples, bits=None, before=b"", after=b""):
    """Return a PNG of an array, with other chunks before and after its pixels."""
    samples = np.atleast_3d(samples)
    height, width, channels = samples.shape
    bits = bits or 8 * samples.itemsize
    header = struct.pack(">IIBB3x", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    pixels = zlib.compress(np.pad(packed(samples, bits), [(0, 0), (1, 0)]).tobytes())
    chunks = png_chunk(b"IHDR", header), before, png_chunk(b"IDAT", pixels), after, png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
