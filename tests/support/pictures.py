"""Pictures made from a seed."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw


def picture(seed, width=96, height=64):
    """Return coloured shapes on a noisy gradient, so that a shifted, mirrored or differently resized copy differs."""
    rng = np.random.default_rng(seed)
    gradient = np.asarray(Image.fromarray(rng.integers(40, 215, (2, 2, 3), np.uint8)).resize((width, height)))
    image = Image.fromarray(gradient + rng.integers(0, 8, (height, width, 3), np.uint8))
    draw = ImageDraw.Draw(image)
    for shape in [draw.ellipse, draw.rectangle] * 3:
        left, right = sorted(rng.integers(0, width, 2))
        top, bottom = sorted(rng.integers(0, height, 2))
        shape((left, top, right, bottom), fill=tuple(rng.integers(0, 256, 3).tolist()))
    return image


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_uri(image, format="PNG", **options):
    data = image if isinstance(image, bytes) else encoded(image, format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"
