"""Decodes images as a viewer would show them."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from trifocal_models.processor import UnusableMediaError

# Pillow knows many more, some of which it reads by running other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"]
_HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"
_STRIP_PIXELS = 1 << 21  # converted at a time, so that only the source and the result are ever whole in memory
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSE_BY_ORIENTATION: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(file: BinaryIO, max_pixels: int) -> Image.Image:
    """Open an image file in one of the accepted formats. Only its header is read."""
    head = file.read(64)
    is_heic = head[4:8] == b"ftyp" and any(brand in head for brand in _HEIC_BRANDS)
    if is_heic and not _register_heic():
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


def check_size(image: Image.Image, max_pixels: int) -> None:
    if not 0 < image.width * image.height <= max_pixels:
        raise UnusableMediaError(
            f"it is {image.width}x{image.height}, and must have 1 to {max_pixels:,} pixels (--max-source-pixels)"
        )


def upright_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """Decode an image to RGB: bring deep grey to 8 bits, flatten transparency on white, and apply the EXIF rotation."""
    check_size(image, max_pixels)
    try:
        image.load()
        transpose = _orientation(image)
        if image.mode != "RGB" or image.has_transparency_data:
            image = _to_rgb(image)  # which frees the source, unless the caller holds it
        return image if transpose is None else image.transpose(transpose)
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise UnusableMediaError(f"it cannot be decoded: {error}") from error


def _orientation(image: Image.Image) -> Image.Transpose | None:
    """Return how an image's EXIF data says to turn it.

    Pillow's `exif_transpose` also rewrites the other tags, and gives up if one of them is malformed.
    """
    with suppress(Exception):  # damaged EXIF data is no reason to refuse the picture
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION_TAG))
    return None


def _to_rgb(image: Image.Image) -> Image.Image:
    convert: Callable[[Image.Image], Image.Image] = _flattened
    if image.mode.startswith(("I", "F")):
        brightest = max(np.nan_to_num(np.asarray(strip)).max() for _, strip in _strips(image))
        convert = partial(_to_eight_bit_grey, white=_white_level(image.mode, brightest))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        convert = _colour_transform(image.info["icc_profile"])
    result = Image.new("RGB", image.size, None)
    for top, strip in _strips(image):
        result.paste(convert(strip).convert("RGB"), (0, top))
    return result


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yield an image's horizontal strips, each with its first row."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _flattened(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _to_eight_bit_grey(image: Image.Image, white: float) -> Image.Image:
    values = np.nan_to_num(np.asarray(image))  # [height, width]
    grey = (values.clip(0).astype(np.float32) * np.float32(255 / white)).round().astype(np.uint8)
    transparent_value = image.info.get("transparency")
    if isinstance(transparent_value, int):
        grey[values == transparent_value] = 255
    return Image.fromarray(grey)


def _white_level(mode: str, brightest: float) -> float:
    """Return the value that stands for white in a deep grey image.

    16 bits have a known range. That of 32-bit integers and floats is the first usual one that holds the image.
    """
    if mode.startswith("I;16"):
        return 65535
    usual_levels = [1, 255, 65535] if mode == "F" else [255, 65535]
    return next((level for level in usual_levels if brightest <= level), brightest)


def _colour_transform(icc_profile: bytes) -> Callable[[Image.Image], Image.Image]:
    """Return what converts CMYK to sRGB through an ICC profile. With one that is unusable, it changes nothing."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, OSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply
    return _flattened


@cache
def _register_heic() -> bool:
    """Teach Pillow to read HEIC, and return whether the package for that is installed."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener(thumbnails=False)
    return True
