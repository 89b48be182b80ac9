"""Turns an opened or a caller's image into upright RGB."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from PIL import Image, TiffImagePlugin

from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.images import tiff
from trifocal_router.intake.media.images.levels import Declared, Range, find_range, measuring_step, to_eight_bits
from trifocal_router.intake.media.images.samples import DECLARED_KEY, DeferredImage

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


def check_size(image: Image.Image, max_pixels: int) -> None:
    if not 0 < image.width * image.height <= max_pixels:
        raise UnusableMediaError(
            f"it is {image.width}x{image.height}, and must have 1 to {max_pixels:,} pixels (--max-source-pixels)"
        )


def pixels_held(image: Image.Image) -> int:
    """Return the memory that decoding an image takes, as a number of ordinary pixels, which have four bytes."""
    sample_bytes = image.sample_bytes if isinstance(image, DeferredImage) else 0
    return max(image.width * image.height, sample_bytes // 4)


def copy_image(image: Image.Image) -> Image.Image:
    """Return a copy that keeps what the image's file declares of its samples, which `Image.copy` would lose."""
    copy = image.copy()
    copy.info[DECLARED_KEY] = _declared(image)
    return copy


def upright_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """Decode an image to RGB: bring samples to 8 bits, flatten transparency on white, and apply the EXIF rotation."""
    check_size(image, max_pixels)
    try:
        if isinstance(image, DeferredImage):
            image = image.decode()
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
    declared = _declared(image)
    if image.mode.startswith(("I", "F")) or (image.mode == "L" and declared.dtype == np.int8):
        convert = _grey_transform(image, declared)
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
    if image.mode == "La":  # which Pillow converts to nothing else
        image = image.convert("LA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _declared(image: Image.Image) -> Declared:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return tiff.declared_by(image.tag_v2)
    if image.format == "PPM" and image.mode == "I":  # which Pillow has scaled from its maxval
        return Declared(full=Range(0, 65535))
    return image.info.get(DECLARED_KEY, Declared())


def _grey_transform(image: Image.Image, declared: Declared) -> Callable[[Image.Image], Image.Image]:
    """Return what converts the strips of a deep or signed grey image to 8 bits."""

    def samples_of(strip: Image.Image) -> np.ndarray:  # [height, width]
        samples = np.asarray(strip)
        return samples if declared.dtype is None else samples.astype(declared.dtype, copy=False)

    step = measuring_step(*image.size)
    measured = np.concatenate([samples_of(strip)[::step, ::step].flatten() for _, strip in _strips(image)])
    shown = find_range(measured, declared)
    transparent_value = image.info.get("transparency")

    def convert(strip: Image.Image) -> Image.Image:
        samples = samples_of(strip)
        grey = to_eight_bits(samples, shown, declared.white_is_zero)
        if isinstance(transparent_value, int):
            grey[samples == transparent_value] = 255
        return Image.fromarray(grey)

    return convert


def _colour_transform(icc_profile: bytes) -> Callable[[Image.Image], Image.Image]:
    """Return what converts CMYK to sRGB through an ICC profile. With one that is unusable, it changes nothing."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, OSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply
    return _flattened
