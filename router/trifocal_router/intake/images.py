"""Decodes images as a viewer would show them."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trifocal_models.processor import UnusableMediaError

# Pillow knows many more, some of which it reads by running other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"]


def open_image(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError as error:
        raise UnusableMediaError(
            f"its {file.seek(0, io.SEEK_END)} bytes are not {', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
        ) from error
    except Image.DecompressionBombError as error:
        raise UnusableMediaError(
            f"it has more than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
        ) from error
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise UnusableMediaError(f"it cannot be decoded: {error}") from error


def upright_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """Apply the EXIF rotation, bring 16 bits down to 8, and flatten transparency on white."""
    if not 0 < image.width * image.height <= max_pixels:
        raise UnusableMediaError(f"it is {image.width}x{image.height}, and must have 1 to {max_pixels:,} pixels")
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:  # as above
        raise UnusableMediaError(f"it cannot be decoded: {error}") from error
