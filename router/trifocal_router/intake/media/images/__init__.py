"""Decodes images as a viewer would show them.

Pillow decodes. The modules of single formats step in where it would refuse a sound file, or ignore what one declares.
"""

from trifocal_router.intake.media.images.opening import FORMATS, open_image
from trifocal_router.intake.media.images.rgb import check_size, copy_image, pixels_held, upright_rgb

__all__ = ["FORMATS", "check_size", "copy_image", "open_image", "pixels_held", "upright_rgb"]
