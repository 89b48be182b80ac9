"""Reads a request's images and videos, and remembers what the model's processor made of them."""

import base64
import binascii
import hashlib
import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from cachetools import LRUCache
from PIL import Image

from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError
from trifocal_router.intake.media.images import open_image, upright_rgb
from trifocal_router.intake.media.video import DEFAULT_FPS, clip_of_frames, opened_clip
from trifocal_router.options import Options
from trifocal_router.request import ImageSource, Video
from trifocal_router.telemetry import metrics

_MAX_FRAMES = 768
_LEAST_TOKENS_PER_FRAME = 32  # a long video gets fewer frames, rather than frames too small to show anything


class MediaPreparer:
    """Safe to call from several threads."""

    def __init__(self, processor: Processor, options: Options, on_cpu: bool) -> None:
        self._processor, self._max_source_pixels = processor, options.max_source_pixels
        self._video_tokens = options.max_video_tokens or (2048 if on_cpu else 16384)
        self._cache: LRUCache[tuple, PreparedImage] = LRUCache(
            options.image_cache_mb << 20, getsizeof=lambda image: image.pixels.nbytes
        )
        self._lock = threading.Lock()
        if Image.MAX_IMAGE_PIXELS:  # Pillow has a limit too, which must not be the lower one
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, options.max_source_pixels)

    def image(self, source: ImageSource, max_pixels: int | None) -> PreparedImage:
        def prepare(image: Image.Image) -> PreparedImage:
            return self._processor.prepare(upright_rgb(image, self._max_source_pixels), max_pixels)

        if isinstance(source, Image.Image):
            return prepare(source)
        return self._cached(source, lambda file: prepare(open_image(file, self._max_source_pixels)), max_pixels)

    def video(self, video: Video, max_pixels: int | None, check_time: Callable[[], None]) -> PreparedImage:
        fps = video.fps or DEFAULT_FPS
        most = min(video.max_frames or _MAX_FRAMES, self._video_tokens // _LEAST_TOKENS_PER_FRAME)

        def prepare(file: BinaryIO) -> PreparedImage:
            with opened_clip(file, fps, most, self._max_source_pixels, check_time) as clip:
                return self._processor.prepare_video(clip, self._video_tokens, max_pixels)

        if isinstance(video.source, str | bytes | Path):
            return self._cached(video.source, prepare, max_pixels, fps, most)
        clip = clip_of_frames(video.source, video.times, fps, most, self._max_source_pixels)
        return self._processor.prepare_video(clip, self._video_tokens, max_pixels)

    def _cached(
        self, source: str | bytes | Path, prepare: Callable[[BinaryIO], PreparedImage], *settings: object
    ) -> PreparedImage:
        with _opened(source) as file:
            key = hashlib.file_digest(file, "sha256").digest(), *settings  # type: ignore[call-overload]
            with self._lock:
                prepared = self._cache.get(key)
            metrics.PIXEL_CACHE["miss" if prepared is None else "hit"].inc()
            if prepared is None:
                file.seek(0)
                prepared = prepare(file)
        if prepared.pixels.nbytes <= self._cache.maxsize:
            with self._lock:
                self._cache[key] = prepared
        return prepared


@contextmanager
def _opened(source: str | bytes | Path) -> Iterator[BinaryIO]:
    try:
        file = source.open("rb") if isinstance(source, Path) else None
    except (OSError, ValueError) as error:
        raise UnusableMediaError(f"cannot read the file: {error}") from error
    with file or io.BytesIO(source if isinstance(source, bytes) else _read_data_uri(str(source))) as opened:
        yield opened


def _read_data_uri(uri: str) -> bytes:
    header, _, payload = uri.strip().partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise UnusableMediaError(
            f"it must be an http URL or a data URI such as data:image/png;base64,..., not {uri[:40]!r}"
        )
    # People send base64 wrapped in lines, without its padding, and in the URL-safe alphabet.
    digits = unquote(payload).encode(errors="replace").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        raise UnusableMediaError(f"its base64 encoding is invalid: {error}") from error
