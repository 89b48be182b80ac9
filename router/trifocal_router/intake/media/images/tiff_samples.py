"""Reads the samples of a TIFF that Pillow has no mode for.

Pillow still decompresses: it is given the same strips or tiles as those of a grey image with a pixel for each byte.
imagecodecs, through which tifffile reads such files, crashes the process on a damaged LZW strip.
"""

import io
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

_UNCOMPRESSED, _PACKBITS = 1, 32773
_COMPRESSIONS = _UNCOMPRESSED, _PACKBITS, 5, 8, 32946, 34925, 50000  # also LZW, Deflate twice, LZMA and Zstandard
_NO_PREDICTOR, _HORIZONTAL_PREDICTOR, _FLOAT_PREDICTOR = 1, 2, 3
KIND_BY_SAMPLE_FORMAT = {1: "u", 2: "i", 3: "f"}
_BITS_BY_KIND = {"u": (*range(1, 17), 32, 64), "i": (8, 16, 32, 64), "f": (16, 32, 64)}
_HEADER_BYTES = 8
_MAX_SAMPLES = 8  # of a pixel
_BAND_BYTES = 1 << 20  # unpacked at a time


@dataclass(frozen=True)
class Layout:
    """How a page's samples are stored. A segment is a strip or a tile; a plane is one channel, or all interleaved."""

    width: int
    height: int
    samples: int  # of a pixel
    planes: int
    bits: int  # of a sample
    dtype: np.dtype  # in the file's byte order
    compression: int
    predictor: int
    fill_order: int
    is_tiled: bool
    segment_width: int
    segment_height: int
    offsets: Sequence[int]
    byte_counts: Sequence[int]

    @property
    def across(self) -> int:
        return -(-self.width // self.segment_width)

    @property
    def down(self) -> int:
        return -(-self.height // self.segment_height)

    @property
    def rows(self) -> int:
        """The rows of all a plane's segments, one below the other. Tiles are padded, and the last strip is not."""
        return self.across * self.down * self.segment_height if self.is_tiled else self.height

    @property
    def interleaved(self) -> int:
        return self.samples // self.planes

    @property
    def row_samples(self) -> int:
        return self.segment_width * self.interleaved

    @property
    def sample_bytes(self) -> int:
        return self.planes * self.rows * self.row_samples * self.dtype.itemsize


def first_value(tags: Mapping[int, Any], tag: int, default: Any) -> Any:
    """Return a tag's value, or the first channel's if it has one for each."""
    value = tags.get(tag, default)
    return value[0] if isinstance(value, tuple | bytes) else value


def read_layout(tags: Any) -> Layout | None:
    """Return how a page is stored, or None if `read_samples` cannot read that."""
    width = int(tags[Tag.ImageWidth])
    height = int(tags[Tag.ImageLength])
    samples = tags.get(Tag.SamplesPerPixel, 1)
    bits = first_value(tags, Tag.BitsPerSample, 1)
    kind = KIND_BY_SAMPLE_FORMAT.get(first_value(tags, Tag.SampleFormat, 1))
    compression = tags.get(Tag.Compression, _UNCOMPRESSED)
    predictor = _NO_PREDICTOR if compression in (_UNCOMPRESSED, _PACKBITS) else tags.get(Tag.Predictor, _NO_PREDICTOR)
    is_uniform = all(len(set(tags.get(tag, ()))) <= 1 for tag in (Tag.BitsPerSample, Tag.SampleFormat))
    if kind is None or bits not in _BITS_BY_KIND[kind] or not is_uniform or samples > _MAX_SAMPLES:
        return None
    predictors = (_NO_PREDICTOR,) if bits % 8 else (_NO_PREDICTOR, _HORIZONTAL_PREDICTOR, _FLOAT_PREDICTOR)
    if compression not in _COMPRESSIONS or predictor not in predictors:
        return None
    is_tiled = Tag.TileOffsets in tags
    return Layout(
        width=width,
        height=height,
        samples=samples,
        planes=samples if tags.get(Tag.PlanarConfiguration) == 2 else 1,
        bits=bits,
        dtype=np.dtype(f"{'>' if tags.prefix == b'MM' else '<'}{kind}{-(-bits // 8)}"),
        compression=compression,
        predictor=predictor,
        fill_order=tags.get(Tag.FillOrder, 1),
        is_tiled=is_tiled,
        segment_width=int(tags[Tag.TileWidth]) if is_tiled else width,
        segment_height=int(tags[Tag.TileLength]) if is_tiled else min(int(tags.get(Tag.RowsPerStrip, height)), height),
        offsets=tags.get(Tag.TileOffsets if is_tiled else Tag.StripOffsets, ()),
        byte_counts=tags.get(Tag.TileByteCounts if is_tiled else Tag.StripByteCounts, ()),
    )


def read_samples(file: BinaryIO, layout: Layout) -> np.ndarray:  # [height, width, samples]
    samples = np.empty((layout.planes, layout.rows, layout.row_samples), layout.dtype.newbyteorder("="))
    for plane in range(layout.planes):
        stored = _decompress(file, layout, plane)
        rows = max(1, _BAND_BYTES // stored.width)
        for top in range(0, stored.height, rows):
            band = stored.crop((0, top, stored.width, min(top + rows, stored.height)))
            samples[plane, top : top + rows] = _unpack(np.asarray(band), layout)
    del stored
    tile_height = layout.segment_height if layout.is_tiled else layout.height
    # [planes, down, across, tile height, tile width, interleaved samples]
    tiles = samples.reshape(layout.planes, -1, layout.across, tile_height, layout.segment_width, layout.interleaved)
    pixels = tiles.transpose(1, 3, 2, 4, 0, 5).reshape(-1, layout.across * layout.segment_width, layout.samples)
    return pixels[: layout.height, : layout.width]


def _decompress(file: BinaryIO, layout: Layout, plane: int) -> Image.Image:
    """Return a plane's bytes as a grey image, which has its segments one below the other."""
    count = layout.across * layout.down
    offsets = layout.offsets[plane * count : (plane + 1) * count]
    byte_counts = layout.byte_counts[plane * count : (plane + 1) * count]
    if len(offsets) < count or len(byte_counts) < count:
        raise ValueError("some of its strips or tiles are missing")
    start = min(offsets)
    stop = max(offset + size for offset, size in zip(offsets, byte_counts, strict=True))
    if stop > file.seek(0, io.SEEK_END):
        raise ValueError("image file is truncated")
    file.seek(start)  # only this page's part is read, since the file may have a thousand
    tags: dict[int, Sequence[int]] = {
        Tag.ImageWidth: [-(-layout.row_samples * layout.bits // 8)],
        Tag.ImageLength: [layout.rows],
        Tag.BitsPerSample: [8],
        Tag.Compression: [layout.compression],
        Tag.PhotometricInterpretation: [1],
        Tag.FillOrder: [layout.fill_order],
        Tag.StripOffsets: [_HEADER_BYTES + offset - start for offset in offsets],
        Tag.RowsPerStrip: [layout.segment_height],
        Tag.StripByteCounts: byte_counts,
    }
    image = Image.open(io.BytesIO(_with_tags(file.read(stop - start), tags)), formats=["TIFF"])
    image.load()
    return image


def _with_tags(segments: bytes, tags: Mapping[int, Sequence[int]]) -> bytes:
    """Return a TIFF with these bytes after its header, whose only page has these tags: lists of 32-bit integers."""
    arrays_start = _HEADER_BYTES + len(segments)
    arrays = b""
    entries = b""
    for tag, values in tags.items():
        if len(values) == 1:
            entries += struct.pack("<HHII", tag, 4, 1, values[0])
        else:
            entries += struct.pack("<HHII", tag, 4, len(values), arrays_start + len(arrays))
            arrays += struct.pack(f"<{len(values)}I", *values)
    header = b"II*\0" + struct.pack("<I", arrays_start + len(arrays))
    return b"".join([header, segments, arrays, struct.pack("<H", len(tags)), entries, bytes(4)])


def _unpack(stored: np.ndarray, layout: Layout) -> np.ndarray:
    """Turn rows of bytes into rows of samples."""
    rows = len(stored)
    dtype = layout.dtype
    interleaved = layout.interleaved
    if layout.bits % 8:  # packed, with the highest bit first
        bits = np.unpackbits(stored, axis=1, count=layout.row_samples * layout.bits).reshape(rows, -1, layout.bits)
        return bits @ (1 << np.arange(layout.bits, dtype=np.uint16)[::-1])
    if layout.predictor == _FLOAT_PREDICTOR:  # differences of bytes, with all the samples' highest bytes first
        summed = stored.reshape(rows, -1, interleaved).cumsum(axis=1, dtype=np.uint8)
        by_sample = summed.reshape(rows, dtype.itemsize, -1).transpose(0, 2, 1).copy()
        return by_sample.view(dtype.newbyteorder(">"))[..., 0]
    if layout.predictor == _HORIZONTAL_PREDICTOR:  # differences of samples, taken as unsigned
        differences = stored.view(f"{dtype.byteorder}u{dtype.itemsize}").reshape(rows, -1, interleaved)
        return differences.cumsum(axis=1, dtype=f"u{dtype.itemsize}").view(dtype.newbyteorder("=")).reshape(rows, -1)
    return stored.view(dtype)
