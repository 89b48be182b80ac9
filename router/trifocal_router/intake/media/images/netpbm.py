"""Opens PBM, PGM and PPM. Pillow reads the header, but would scale to most maxvals in a loop of Python."""

import math
from typing import BinaryIO

import numpy as np
from PIL import Image

from trifocal_router.intake.media.images.levels import Declared, Range
from trifocal_router.intake.media.images.samples import DeferredImage, image_of_samples

SIGNATURES = tuple(b"P%d%c" % (kind, space) for kind in range(1, 7) for space in b" \t\r\n")


def open_netpbm(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=["PPM"])
    decoder, _, offset, arguments = image.tile[0]
    if not isinstance(arguments, tuple):  # the samples need no scaling
        return image
    maxval = arguments[-1]
    shape = image.height, image.width, len(image.getbands())
    count = math.prod(shape)

    def decode() -> Image.Image:
        file.seek(offset)
        if decoder == "ppm_plain":
            samples = np.fromstring(file.read(), np.uint16, sep=" ")
        else:
            dtype = np.dtype(np.uint8 if maxval < 256 else ">u2")
            raster = file.read(count * dtype.itemsize)
            samples = np.frombuffer(raster, dtype, len(raster) // dtype.itemsize)
        if len(samples) < count:
            raise ValueError("image file is truncated")
        return image_of_samples(samples[:count].reshape(shape), Declared(full=Range(0, maxval)))

    return DeferredImage(image.size, 2 * count, decode)
