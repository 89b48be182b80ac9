"""Opens a TIFF's first image, and reads what its tags declare. `tiff_pages.py` makes any page the first."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImagePalette, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.images.levels import Declared, Range
from trifocal_router.intake.media.images.samples import DeferredImage, image_of_samples
from trifocal_router.intake.media.images.tiff_samples import (
    KIND_BY_SAMPLE_FORMAT,
    Layout,
    first_value,
    read_layout,
    read_samples,
)

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK, _YCBCR = 0, 1, 2, 5, 6  # values of PhotometricInterpretation
_COLOUR_CHANNELS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _CMYK: 4}
_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA = 1, 2  # values of ExtraSamples
_MAX_THUMBNAIL_SIDE = 1024


def open_tiff(file: BinaryIO, max_pixels: int) -> Image.Image:
    tags = _read_tags(file)
    _refuse_thumbnail(tags)
    if not _pillow_misreads(tags):
        with suppress(UnidentifiedImageError):
            return _mended(Image.open(file, formats=["TIFF"]))

    if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
        raise UnusableMediaError("it is a TIFF that is damaged or cut short")
    layout = read_layout(tags)
    channels = _COLOUR_CHANNELS.get(tags.get(Tag.PhotometricInterpretation, _BLACK_IS_ZERO))
    if layout is None or channels is None or channels > layout.samples:
        raise UnusableMediaError(f"it is a TIFF of an unsupported kind: {_describe(tags)}")
    if layout.sample_bytes > 2 * max_pixels:
        raise UnusableMediaError(
            f"it is a TIFF whose samples take {layout.sample_bytes:,} bytes, more than twice --max-source-pixels"
        )
    return DeferredImage((layout.width, layout.height), layout.sample_bytes, lambda: _decode(file, tags, layout))


def declared_by(tags: Mapping[int, Any]) -> Declared:
    bits = first_value(tags, Tag.BitsPerSample, 1)
    kind = KIND_BY_SAMPLE_FORMAT.get(first_value(tags, Tag.SampleFormat, 1), "u")
    full = Range(0, 2**bits - 1) if kind == "u" and bits <= 16 else None
    used = _tagged_range(tags, Tag.MinSampleValue, Tag.MaxSampleValue)
    if used and used.white >= 2 ** (min(bits, 64) - 1):
        used = None  # with the top bit in use, these tags are statistics and not a depth
    window = _tagged_range(tags, Tag.SMinSampleValue, Tag.SMaxSampleValue)
    if kind == "u" and bits <= 8:  # which every viewer shows as they are
        used = window = None
    return Declared(
        dtype=np.dtype(f"{kind}{bits // 8}") if kind != "f" and bits in (8, 16, 32) else None,
        full=full,
        used=used,
        window=None if window == full else window,
        white_is_zero=tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO,
    )


def _tagged_range(tags: Mapping[int, Any], least_tag: int, greatest_tag: int) -> Range | None:
    """Return the range of all the channels that two tags give, or None if it is missing or makes no sense."""
    with suppress(KeyError, TypeError, ValueError):
        tagged = Range(float(np.min(tags.get(least_tag, 0))), float(np.max(tags[greatest_tag])))
        if 0 < tagged.span < math.inf:
            return tagged
    return None


def _read_tags(file: BinaryIO) -> TiffImagePlugin.ImageFileDirectory_v2:
    file.seek(0)
    header = file.read(16)
    is_big_tiff = header[2] == 43
    if header[3] == 43:
        raise UnusableMediaError("it is a TIFF of an unsupported kind: BigTIFF in big-endian order")
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_big_tiff else header[:8])
    file.seek(tags.next)
    tags.load(file)
    return tags


def _refuse_thumbnail(tags: Mapping[int, Any]) -> None:
    """Most cameras' RAW files are TIFFs whose first page is a thumbnail, which Pillow would take for the picture."""
    is_reduced = first_value(tags, Tag.NewSubfileType, 0) == 1 and Tag.SubIFDs in tags
    if is_reduced and max(tags.get(Tag.ImageWidth, 0), tags.get(Tag.ImageLength, 0)) < _MAX_THUMBNAIL_SIDE:
        raise UnusableMediaError("it is a camera's RAW file (such as DNG or NEF), whose first page is a thumbnail")


def _pillow_misreads(tags: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    """Return whether Pillow, if it opened the file, would give wrong pixels or too few of their bits."""
    photometric = tags.get(Tag.PhotometricInterpretation)
    is_compressed = tags.get(Tag.Compression, 1) != 1
    if photometric == _YCBCR:
        return not is_compressed and tags.get(Tag.YCbCrSubSampling, (1, 1)) != (1, 1)
    if photometric not in _COLOUR_CHANNELS:
        return False
    if tags.get(Tag.PlanarConfiguration) == 2:
        has_extra = Tag.ExtraSamples in tags
        if has_extra and photometric == _BLACK_IS_ZERO:  # whose alpha is lost
            return True
        is_plain = first_value(tags, Tag.BitsPerSample, 1) == 8 and photometric != _WHITE_IS_ZERO and not has_extra
        if not is_compressed and not is_plain:  # each plane is read as plain bytes
            return True
    if first_value(tags, Tag.SampleFormat, 1) != 1 and tags.prefix == b"MM" and is_compressed:
        return first_value(tags, Tag.BitsPerSample, 1) > 8  # whose bytes are swapped twice
    declared = declared_by(tags)
    return photometric in (_RGB, _CMYK) and bool(declared.used or declared.window)  # only the high bytes are kept


def _mended(image: Any) -> Image.Image:
    """Mend a palette of 8-bit colours, and drop the metadata on whose damage loading would fail."""
    colours = image.tag_v2.get(Tag.ColorMap)
    if image.palette and max(colours) < 256:  # the standard asks for 16 bits, but libtiff takes these too
        image.palette = ImagePalette.raw("RGB;L", bytes(colours))
    if not isinstance(image.info.get("xmp", b""), bytes):
        del image.info["xmp"]
    exif = image.getexif()
    for tag in set(exif) - {Tag.Orientation}:
        del exif[tag]
    return image


def _decode(file: BinaryIO, tags: Mapping[int, Any], layout: Layout) -> Image.Image:
    samples = read_samples(file, layout)
    channels = _COLOUR_CHANNELS[tags.get(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)]
    extra = first_value(tags, Tag.ExtraSamples, _PLAIN_ALPHA if layout.samples == channels + 1 else 0)
    has_alpha = layout.samples > channels and extra in (_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA)
    alpha = samples[..., channels : channels + 1] if has_alpha else None
    image = image_of_samples(samples[..., :channels], declared_by(tags), alpha, extra == _PREMULTIPLIED_ALPHA)
    image.info["icc_profile"] = tags.get(Tag.InterColorProfile)
    image.getexif()[Tag.Orientation] = tags.get(Tag.Orientation, 1)
    return image


def _describe(tags: Mapping[int, Any]) -> str:
    if Tag.DNGVersion in tags:
        return "a camera's RAW file (DNG)"
    shown = Tag.PhotometricInterpretation, Tag.SamplesPerPixel, Tag.BitsPerSample, Tag.SampleFormat, Tag.Compression
    return ", ".join(f"{tag.name} {str(first_value(tags, tag, ''))[:20]}" for tag in shown if tag in tags)
