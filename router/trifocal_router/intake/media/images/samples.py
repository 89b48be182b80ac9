"""Images whose samples are read into an array, since no mode of Pillow holds them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image

from trifocal_router.intake.media.images.levels import Declared, find_range, measuring_step, to_eight_bits

DECLARED_KEY = "trifocal.declared"  # of an image's `info`
_BAND_PIXELS = 1 << 19  # converted at a time


class DeferredImage(Image.Image):
    """An image of which only the size is known. `decode` returns another image, with 8 bits for each sample."""

    def __init__(self, size: tuple[int, int], sample_bytes: int, decode: Callable[[], Image.Image]) -> None:
        super().__init__()
        self._size = size
        self.sample_bytes = sample_bytes  # of the whole array
        self.decode = decode


def image_of_samples(
    colour: np.ndarray,  # [height, width, 1 for grey or 3 for RGB or 4 for CMYK]
    declared: Declared,
    alpha: np.ndarray | None = None,  # [height, width, 1]
    is_premultiplied: bool = False,
) -> Image.Image:
    """Return an image with 8 bits for each sample, flattened on white."""
    height, width, channels = colour.shape
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[channels]
    step = measuring_step(width, height)
    shown = find_range(colour[::step, ::step], declared)
    if alpha is not None:
        # A range that is declared for the colours is that of the alpha only if it holds it.
        of_alpha = replace(declared, used=declared.used or declared.window, window=None)
        opacities = find_range(alpha[::step, ::step], of_alpha)

    image = Image.new(mode, (width, height))
    rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, rows):
        band = colour[top : top + rows]
        if channels > 1 and band.dtype.kind == "u" and shown == (0, 65535):
            levels = (band.clip(max=65535) >> 8).astype(np.uint8)  # as Pillow reads 16-bit colour
        else:
            levels = to_eight_bits(band, shown, declared.white_is_zero)
        if alpha is not None:
            opacity = to_eight_bits(alpha[top : top + rows], opacities) / np.float32(255)
            paper = 0 if mode == "CMYK" else 255
            painted = levels if is_premultiplied else levels * opacity
            levels = (painted + paper * (1 - opacity)).clip(0, 255).round().astype(np.uint8)
        image.paste(Image.frombytes(mode, (width, len(band)), levels.tobytes()), (0, top))
    return image
