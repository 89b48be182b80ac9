"""Reads a request's images and videos, and caches what the model's processor makes of them (the pixel cache)."""

import base64
import binascii
import hashlib
import io
import threading
from collections.abc import Callable
from typing import BinaryIO
from urllib.parse import unquote

from cachetools import LRUCache
from PIL import Image

from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError
from trifocal_router.intake.media.images import open_image, upright_rgb
from trifocal_router.intake.media.video import DEFAULT_FPS, clip_of_frames, open_clip
from trifocal_router.options import Options
from trifocal_router.request import FileSource, ImageItem, MediaItem, VideoItem
from trifocal_router.telemetry import metrics

_LOW_DETAIL_PIXELS = 512**2
_MAX_FRAMES = 768
_MIN_TOKENS_PER_FRAME = 32  # a long video gets fewer frames, rather than frames too small to show anything
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaPreparer:
    """Turns an image or a video into pixels, placeholder tokens and positions. It is safe to call from several threads.

    It owns the pixel cache, whose key is a file's SHA-256 and the settings that it was prepared with.
    """

    def __init__(self, processor: Processor, options: Options, on_cpu: bool) -> None:
        self._processor = processor
        self._max_source_pixels = options.max_source_pixels
        self._max_video_tokens = options.max_video_tokens or (2048 if on_cpu else 16384)
        self._cache: LRUCache[tuple, PreparedImage] = LRUCache(
            options.image_cache_mb << 20, getsizeof=lambda image: image.pixels.nbytes
        )
        self._cache_lock = threading.Lock()
        if Image.MAX_IMAGE_PIXELS:  # Pillow has a limit too, which must not be the lower one
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, options.max_source_pixels)

    def prepare(self, item: MediaItem, max_pixels: int | None, check_time: Callable[[], None]) -> PreparedImage:
        """Decode and resize an item whose source is no URL. `check_time` raises to stop the decoding of a video."""
        if isinstance(item, ImageItem):
            return self._prepare_image(item, max_pixels)
        return self._prepare_video(item, max_pixels, check_time)

    def _prepare_image(self, item: ImageItem, max_pixels: int | None) -> PreparedImage:
        if item.low_detail:
            max_pixels = min(max_pixels or _LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS)

        def from_image(image: Image.Image) -> PreparedImage:
            return self._processor.prepare(upright_rgb(image, self._max_source_pixels), max_pixels)

        def from_file(file: BinaryIO) -> PreparedImage:
            return from_image(open_image(file, self._max_source_pixels))

        if isinstance(item.source, Image.Image):
            return from_image(item.source)
        return self._through_cache(item.source, from_file, settings=(max_pixels,))

    def _prepare_video(self, video: VideoItem, max_pixels: int | None, check_time: Callable[[], None]) -> PreparedImage:
        fps = video.fps or DEFAULT_FPS
        max_frames = min(video.max_frames or _MAX_FRAMES, self._max_video_tokens // _MIN_TOKENS_PER_FRAME)

        def from_file(file: BinaryIO) -> PreparedImage:
            with open_clip(file, fps, max_frames, self._max_source_pixels, check_time) as clip:
                return self._processor.prepare_video(clip, self._max_video_tokens, max_pixels)

        if isinstance(video.source, FileSource):
            return self._through_cache(video.source, from_file, settings=(max_pixels, fps, max_frames))
        clip = clip_of_frames(video.source, video.times, fps, max_frames, self._max_source_pixels)
        return self._processor.prepare_video(clip, self._max_video_tokens, max_pixels)

    def _through_cache(
        self, source: FileSource, from_file: Callable[[BinaryIO], PreparedImage], settings: tuple
    ) -> PreparedImage:
        """Return what `from_file` makes of a file, unless the pixel cache has that already."""
        with _open_source(source) as file:
            digest = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
            key = (digest, settings)
            with self._cache_lock:
                prepared = self._cache.get(key)
            metrics.PIXEL_CACHE["miss" if prepared is None else "hit"].inc()
            if prepared is None:
                file.seek(0)
                prepared = from_file(file)
        if prepared.pixels.nbytes <= self._cache.maxsize:
            with self._cache_lock:
                self._cache[key] = prepared
        return prepared


def _open_source(source: FileSource) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if isinstance(source, str):
        return io.BytesIO(_read_data_uri(source))
    try:
        return source.open("rb")
    except (OSError, ValueError) as error:
        raise UnusableMediaError(f"cannot read the file: {error}") from error


def _read_data_uri(uri: str) -> bytes:
    header, _, payload = uri.strip().partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise UnusableMediaError(
            f"it must be an http URL or a data URI such as data:image/png;base64,..., not {uri[:40]!r}"
        )
    # People send base64 wrapped in lines, without its padding, and in the URL-safe alphabet.
    digits = unquote(payload).encode(errors="replace")
    digits = digits.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    padding = b"=" * (-len(digits) % 4)
    try:
        return base64.b64decode(digits + padding, validate=True)
    except binascii.Error as error:
        raise UnusableMediaError(f"its base64 encoding is invalid: {error}") from error
