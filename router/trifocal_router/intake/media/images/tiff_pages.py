"""Finds a TIFF's pages, and makes any of them look like the first.

A TIFF is a chain of directories, each with the tags of one image. Pillow's `seek` would read all those before a page,
and fail at one that it has no mode for.
"""

import io
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from PIL.ExifTags import Base as Tag

from trifocal_models.processor import UnusableMediaError

_MAX_DIRECTORIES = 1 << 16
_EXAMINED_TAGS = 32  # of a directory. Tags are sorted, and those that say what it is come first.
_REDUCED_OR_MASK = 0b101  # bits of NewSubfileType
_REDUCED = 2  # as the older SubfileType
_MASK = 4  # as PhotometricInterpretation
_SHORT, _LONG = 3, 4  # types of a tag's value
_CANON_RAW = b"CR\x02"  # after the header


class _Variant(NamedTuple):
    """How a file writes its numbers, as codes of `struct`."""

    order: str
    entry_count: str  # of a directory
    offset: str
    first_pointer: int  # where the header has the first directory's offset

    @classmethod
    def of(cls, head: bytes) -> "_Variant":
        order = "<" if head.startswith(b"II") else ">"
        is_big_tiff = 43 in head[2:4]
        return cls(order, "Q", "Q", 8) if is_big_tiff else cls(order, "H", "I", 4)

    @property
    def entry(self) -> struct.Struct:  # the tag, its type, the number of its values, and the first of their bytes
        return struct.Struct(f"{self.order}HH{self.offset}{struct.calcsize(self.order + self.offset)}s")

    def read(self, file: BinaryIO, position: int, code: str) -> int:
        file.seek(position)
        return struct.unpack(self.order + code, file.read(struct.calcsize(self.order + code)))[0]


class _Directory(NamedTuple):
    tags: dict[int, int | None]  # the first few, with their values if those are small integers
    next_pointer: int  # where it has the next directory's offset


_UNREADABLE = struct.error, OSError, OverflowError, ValueError


def page_directories(file: BinaryIO, check_time: Callable[[], None]) -> list[int]:
    """Return the offset of each page's directory. There is at least one.

    A directory that cannot be read counts as a page, so that a file which is cut short is not taken for a whole one.
    """
    head = file.read(16)
    variant = _Variant.of(head)
    try:
        first = variant.read(file, variant.first_pointer, variant.offset)
    except _UNREADABLE:
        return [0]
    pages = []
    seen: set[int] = set()
    offset = first
    while offset and offset not in seen:
        check_time()
        seen.add(offset)
        if len(seen) > _MAX_DIRECTORIES:
            raise UnusableMediaError(f"it is a TIFF with more than {_MAX_DIRECTORIES:,} images")
        try:
            directory = _read_directory(file, offset, variant)
        except _UNREADABLE:
            pages.append(offset)
            break
        if offset == first and _is_camera_raw(head, directory):
            break
        if _is_page(directory):
            pages.append(offset)
        try:
            offset = variant.read(file, directory.next_pointer, variant.offset)
        except _UNREADABLE:  # some writers end the file before the last pointer
            break
    return pages or [first]


def starting_at(file: BinaryIO, directory: int) -> BinaryIO:
    """Return a view of a TIFF whose header names this directory as the first."""
    file.seek(0)
    head = file.read(16)
    variant = _Variant.of(head)
    view: Any = _WithHeader(
        file, head[: variant.first_pointer] + struct.pack(variant.order + variant.offset, directory)
    )
    view.seek(0)
    return view


def first_image_only(content: bytes) -> bytes:
    """Return a TIFF whose chain ends after the first directory."""
    variant = _Variant.of(content[:16])
    file = io.BytesIO(content)
    with suppress(*_UNREADABLE):  # then the chain ends there anyway
        first = variant.read(file, variant.first_pointer, variant.offset)
        next_pointer = _read_directory(file, first, variant).next_pointer
        if variant.read(file, next_pointer, variant.offset):
            file.seek(next_pointer)
            file.write(struct.pack(variant.order + variant.offset, 0))
    return file.getvalue()


def _read_directory(file: BinaryIO, offset: int, variant: _Variant) -> _Directory:
    count = variant.read(file, offset, variant.entry_count)
    entries_start = file.tell()
    entry = variant.entry
    tags: dict[int, int | None] = {}
    for _ in range(min(count, _EXAMINED_TAGS)):
        tag, kind, _, value = entry.unpack(file.read(entry.size))
        code = {_SHORT: "H", _LONG: "I"}.get(kind)
        tags[tag] = struct.unpack_from(variant.order + code, value)[0] if code else None
    return _Directory(tags, entries_start + count * entry.size)


def _is_page(directory: _Directory) -> bool:
    """Thumbnails, the levels of a pyramid and masks are no pages."""
    tags = directory.tags
    is_exif_thumbnail = Tag.JpegIFOffset in tags and Tag.ImageWidth not in tags
    return not (
        not tags
        or is_exif_thumbnail
        or (tags.get(Tag.NewSubfileType) or 0) & _REDUCED_OR_MASK
        or tags.get(Tag.SubfileType) == _REDUCED
        or tags.get(Tag.PhotometricInterpretation) == _MASK
    )


def _is_camera_raw(head: bytes, first: _Directory) -> bool:
    """Return whether this is a camera's raw file, whose other directories hold previews and the sensor's data."""
    return head[8:11] == _CANON_RAW or (not _is_page(first) and Tag.SubIFDs in first.tags)


class _WithHeader:
    """A file whose first bytes read differently.

    libtiff gets the file itself, by `fileno` or `getvalue`, and Pillow tells it which directory to decode.
    """

    def __init__(self, file: BinaryIO, header: bytes) -> None:
        self._file = file
        self._header = header

    def read(self, size: int = -1) -> bytes:
        position = self._file.tell()
        data = self._file.read(size)
        replaced = self._header[position : position + len(data)]
        return replaced + data[len(replaced) :]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
