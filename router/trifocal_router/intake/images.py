"""Decodes images as a viewer would show them, and remembers what the model's processor made of them."""

import base64
import binascii
import hashlib
import io
import threading
import warnings
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from cachetools import LRUCache
from PIL import Image, ImageOps, UnidentifiedImageError

from trifocal_models.processor import PreparedImage, Processor, UnusableImageError
from trifocal_router.request import ImageSource
from trifocal_router.telemetry import metrics

MAX_SOURCE_PIXELS = 128_000_000
# Pillow knows many more, some of which it reads by running other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # ours is the limit


class ImagePreparer:
    """Safe to call from several threads."""

    def __init__(self, processor: Processor, cache_bytes: int) -> None:
        self._processor = processor
        self._cache: LRUCache[bytes, PreparedImage] = LRUCache(cache_bytes, getsizeof=lambda image: image.pixels.nbytes)
        self._lock = threading.Lock()

    def prepare(self, source: ImageSource) -> PreparedImage:
        if isinstance(source, Image.Image):
            return self._processor.prepare(upright_rgb(source))
        data = _read(source)
        key = hashlib.sha256(data).digest()
        with self._lock:
            prepared = self._cache.get(key)
        metrics.PIXEL_CACHE["miss" if prepared is None else "hit"].inc()
        if prepared is None:
            prepared = self._processor.prepare(upright_rgb(_open(data)))
            if prepared.pixels.nbytes <= self._cache.maxsize:
                with self._lock:
                    self._cache[key] = prepared
        return prepared


def _read(source: str | bytes | Path) -> bytes:
    if not isinstance(source, Path):
        return source if isinstance(source, bytes) else _read_data_uri(source)
    try:
        return source.read_bytes()
    except (OSError, ValueError) as error:
        raise UnusableImageError(f"cannot read the file: {error}") from error


def _read_data_uri(uri: str) -> bytes:
    header, _, payload = uri.strip().partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise UnusableImageError(f"it must be a data URI such as data:image/png;base64,..., but it starts {uri[:40]!r}")
    # People send base64 wrapped in lines, without its padding, and in the URL-safe alphabet.
    digits = unquote(payload).encode(errors="replace").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        raise UnusableImageError(f"its base64 encoding is invalid: {error}") from error


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError as error:
        raise UnusableImageError(f"its {len(data)} bytes are not {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from error
    except Image.DecompressionBombError as error:
        raise UnusableImageError(f"it has more than the limit of {MAX_SOURCE_PIXELS:,} pixels") from error
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise UnusableImageError(f"it cannot be decoded: {error}") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF rotation, bring 16 bits down to 8, and flatten transparency on white."""
    if not 0 < image.width * image.height <= MAX_SOURCE_PIXELS:
        raise UnusableImageError(f"it is {image.width}x{image.height}, and must have 1 to {MAX_SOURCE_PIXELS:,} pixels")
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:  # as above
        raise UnusableImageError(f"it cannot be decoded: {error}") from error
