"""Decodes images as a viewer would show them."""

import io
from contextlib import suppress
from functools import cache
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from trifocal_models.processor import UnusableMediaError

# Pillow knows many more, some of which it reads by running other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"]
# Pillow's `exif_transpose` also rewrites the other tags, and gives up if one of them is malformed.
_ORIENTATION = 0x0112
_TURNS: dict[object, str] = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)
_HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"


def open_image(file: BinaryIO, max_pixels: int) -> Image.Image:
    """Reads only the header."""
    head = file.read(64)
    is_heic = head[4:8] == b"ftyp" and any(brand in head for brand in _HEIC_BRANDS)
    if is_heic and not _can_read_heic():
        raise UnusableMediaError("it is HEIC, which needs the package pillow-heif (the extra `heic`)")
    try:
        return Image.open(file, formats=["HEIF"] if is_heic else FORMATS)
    except UnidentifiedImageError as error:
        size = file.seek(0, io.SEEK_END)
        raise UnusableMediaError(f"its {size} bytes are not {', '.join(FORMATS)} or HEIC") from error
    except Image.DecompressionBombError as error:
        raise UnusableMediaError(
            f"it has more than the limit of {max_pixels:,} pixels (--max-source-pixels)"
        ) from error
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise UnusableMediaError(f"it cannot be decoded: {error}") from error


def upright_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """Apply the EXIF rotation, bring deep grey down to 8 bits, and flatten transparency on white."""
    if not 0 < image.width * image.height <= max_pixels:
        raise UnusableMediaError(
            f"it is {image.width}x{image.height}, and must have 1 to {max_pixels:,} pixels (--max-source-pixels)"
        )
    try:
        image.load()
        turn = None
        with suppress(Exception):  # damaged EXIF data is no reason to refuse the picture
            turn = _TURNS.get(image.getexif().get(_ORIENTATION))
        image = image.transpose(Image.Transpose[turn]) if turn else image
        if image.mode[0] in "IF":
            image = _eight_bit_grey(image)
        elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            image = _as_printed(image, profile)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:  # as above
        raise UnusableMediaError(f"it cannot be decoded: {error}") from error


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """16 bits have a known range. That of 32-bit integers and floats is the first usual one that holds them."""
    values = np.nan_to_num(np.asarray(image))
    ranges = [65535] if image.mode.startswith("I;16") else [1, 255, 65535] if image.mode == "F" else [255, 65535]
    white = next((limit for limit in ranges if values.max() <= limit), values.max())
    grey = (values.clip(0).astype(np.float32) * np.float32(255 / white)).round().astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _as_printed(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, OSError):
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image


@cache
def _can_read_heic() -> bool:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener(thumbnails=False)
    return True
