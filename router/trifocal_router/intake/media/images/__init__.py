"""Decodes images as a viewer would show them.

Pillow decodes. The modules of single formats step in where it would refuse a sound file, or ignore what one declares.
"""

from trifocal_router.intake.media.images.opening import FORMATS, is_picture, is_tiff, open_image
from trifocal_router.intake.media.images.rgb import check_size, copy_image, pixels_held, upright_rgb
from trifocal_router.intake.media.images.tiff_pages import first_image_only, page_directories, starting_at

__all__ = [
    "FORMATS",
    "check_size",
    "copy_image",
    "first_image_only",
    "is_picture",
    "is_tiff",
    "open_image",
    "page_directories",
    "pixels_held",
    "starting_at",
    "upright_rgb",
]
