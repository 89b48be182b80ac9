"""Recognises an image file by its bytes, and reads its header."""

import io
import re
from functools import cache
from typing import BinaryIO

from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.images import jpeg, netpbm, png
from trifocal_router.intake.media.images.other_formats import HEAD_BYTES, describe_format
from trifocal_router.intake.media.images.tiff import open_tiff

# Pillow knows many more, some of which it reads by running other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM"]
_HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"
_AVIF_BRANDS = b"avif", b"avis"
_EXIF_ITEM = re.compile(rb"(?<=infe\x02...\x00.\x00\x00)Exif", re.DOTALL)  # the type in an item's entry


def open_image(file: BinaryIO, max_pixels: int) -> Image.Image:
    """Open an image file in one of the accepted formats, for `upright_rgb`. Its pixels are not decoded."""
    head = file.read(HEAD_BYTES)
    try:
        return _open(file, head, max_pixels)
    except UnusableMediaError:
        raise
    except UnidentifiedImageError as error:
        raise UnusableMediaError(_why_unread(head, file.seek(0, io.SEEK_END))) from error
    except Image.DecompressionBombError as error:
        raise UnusableMediaError(
            f"it has more than the limit of {max_pixels:,} pixels (--max-source-pixels)"
        ) from error
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise UnusableMediaError(f"it cannot be decoded: {error}") from error


def is_tiff(head: bytes) -> bool:
    return head.startswith(tuple(TiffImagePlugin.PREFIXES))


def is_picture(head: bytes) -> bool:
    """Return whether a file begins as one of the accepted formats does."""
    signatures = jpeg.SIGNATURE, png.SIGNATURE, *netpbm.SIGNATURES, b"GIF8", b"RIFF", b"BM"
    return head.startswith(signatures) or is_tiff(head) or _has_brand(head, _HEIC_BRANDS + _AVIF_BRANDS)


def _open(file: BinaryIO, head: bytes, max_pixels: int) -> Image.Image:
    if head.startswith(jpeg.SIGNATURE):
        return jpeg.open_jpeg(file)
    if head.startswith(png.SIGNATURE):
        return png.open_png(file)
    if is_tiff(head):
        return open_tiff(file, max_pixels)
    if head.startswith(netpbm.SIGNATURES):
        return netpbm.open_netpbm(file)
    if _has_brand(head, _HEIC_BRANDS):
        if not _register_heic():
            raise UnusableMediaError("it is HEIC, which needs the package pillow-heif (the extra `heic`)")
        return Image.open(file, formats=["HEIF"])
    if _has_brand(head, _AVIF_BRANDS):
        # Damaged EXIF data would have the file refused, and it has its orientation elsewhere.
        file.seek(0)
        file = io.BytesIO(_EXIF_ITEM.sub(b"skip", file.read(), count=1))
    return Image.open(file, formats=["WEBP", "GIF", "BMP", "AVIF"])


def _has_brand(head: bytes, brands: tuple[bytes, ...]) -> bool:
    return head[4:8] == b"ftyp" and any(brand in head[:64] for brand in brands)


def _why_unread(head: bytes, size: int) -> str:
    for name in FORMATS:
        _, accepts = Image.OPEN[name]
        if accepts and accepts(head) is True:
            return f"it begins as {name}, but is damaged or of an unsupported kind"
    accepted = f"{', '.join(FORMATS)} or HEIC"
    if description := describe_format(head):
        return f"it is {description}; an image must be {accepted}"
    return f"its {size} bytes are not {accepted}"


@cache
def _register_heic() -> bool:
    """Teach Pillow to read HEIC, and return whether the package for that is installed."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener(thumbnails=False)
    return True
