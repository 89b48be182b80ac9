"""Reads a request's images and videos, and caches what the model's processor makes of them (the pixel cache)."""

import hashlib
import io
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cachetools import LRUCache
from PIL import Image

from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.media.data_uri import read_data_uri
from trifocal_router.intake.media.images import check_size, open_image, upright_rgb
from trifocal_router.intake.media.video import DEFAULT_FPS, clip_of_frames, frame_pixels, open_clip
from trifocal_router.intake.pieces import Marker
from trifocal_router.options import Options
from trifocal_router.request import FileSource, ImageItem, MediaItem, VideoItem
from trifocal_router.telemetry import metrics

_LOW_DETAIL_PIXELS = 512**2
_MAX_FRAMES = 768
_MIN_TOKENS_PER_FRAME = 32  # a long video gets fewer frames, rather than frames too small to show anything
_BYTES_PER_VIDEO_TOKEN = 6144  # at most: two frames of 32 by 32 pixels
_FRAMES_IN_DECODER = 4  # about


class InspectedMedia(NamedTuple):
    """An image or a video of which only the header has been read: what preparing it will take, and how to do it."""

    source_pixels: int  # that decoding holds at a time; 0 if it is in the pixel cache
    prepared_bytes: int  # about
    prepare: Callable[[], PreparedImage]


class DecodeClock:
    """Counts the time that a prompt's media take on threads, which is not that of waiting for them.

    A thread cannot be cancelled, so `check` also stops one whose request has been `abandoned`.
    """

    def __init__(self, seconds: int, abandoned: threading.Event) -> None:
        self._limit = seconds
        self._abandoned = abandoned
        self._seconds_left = float(seconds)
        self._deadline = 0.0

    @contextmanager
    def running(self, marker: Marker) -> Iterator[None]:
        """Count the block's time. A refusal in it is made to say which image or video it was about."""
        self._deadline = time.monotonic() + self._seconds_left
        try:
            self.check()
            yield
        except UnusableMediaError as error:
            kind = marker.item.kind
            raise InvalidRequestError(f"invalid {kind}: {kind} {marker.number}: {error}") from error
        self._seconds_left = self._deadline - time.monotonic()

    def check(self) -> None:
        if time.monotonic() > self._deadline or self._abandoned.is_set():
            raise UnusableMediaError(f"decoding took more than {self._limit} s (--decode-timeout)")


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

    def inspect(self, item: MediaItem, max_pixels: int | None, check_time: Callable[[], None]) -> InspectedMedia:
        """Read the header of an item whose source is no URL. `check_time` raises to stop long work, now or later."""
        if isinstance(item, ImageItem):
            return self._inspect_image(item, max_pixels, check_time)
        return self._inspect_video(item, max_pixels, check_time)

    def _inspect_image(self, item: ImageItem, max_pixels: int | None, check_time: Callable[[], None]) -> InspectedMedia:
        limit = self._max_source_pixels
        source = item.source
        if item.low_detail:
            max_pixels = min(max_pixels or _LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS)

        def sizes_of(image: Image.Image) -> tuple[int, int]:
            check_size(image, limit)
            return image.width * image.height, self._processor.prepared_bytes(*image.size, max_pixels)

        def measure(file: BinaryIO) -> tuple[int, int]:
            return sizes_of(open_image(file, limit))

        def from_file(file: BinaryIO) -> PreparedImage:
            return self._processor.prepare(upright_rgb(open_image(file, limit), limit), max_pixels)

        if isinstance(source, Image.Image):
            return InspectedMedia(
                *sizes_of(source), lambda: self._processor.prepare(upright_rgb(source, limit), max_pixels)
            )
        return self._through_cache(_content_of(source, check_time), measure, from_file, settings=(max_pixels,))

    def _inspect_video(
        self, video: VideoItem, max_pixels: int | None, check_time: Callable[[], None]
    ) -> InspectedMedia:
        limit = self._max_source_pixels
        source = video.source
        fps = video.fps or DEFAULT_FPS
        max_frames = min(video.max_frames or _MAX_FRAMES, self._max_video_tokens // _MIN_TOKENS_PER_FRAME)
        prepared_bytes = self._max_video_tokens * _BYTES_PER_VIDEO_TOKEN

        def measure(file: BinaryIO) -> tuple[int, int]:
            return max(1, _FRAMES_IN_DECODER * frame_pixels(file)), prepared_bytes

        def from_file(file: BinaryIO) -> PreparedImage:
            with open_clip(file, fps, max_frames, limit, check_time) as clip:
                return self._processor.prepare_video(clip, self._max_video_tokens, max_pixels)

        if isinstance(source, FileSource):
            settings = max_pixels, fps, max_frames
            return self._through_cache(_content_of(source, check_time), measure, from_file, settings)
        clip = clip_of_frames(source, video.times, fps, max_frames, limit)
        return InspectedMedia(
            max(1, source[0].width * source[0].height),
            prepared_bytes,
            lambda: self._processor.prepare_video(clip, self._max_video_tokens, max_pixels),
        )

    def _through_cache(
        self,
        content: bytes | Path,
        measure: Callable[[BinaryIO], tuple[int, int]],
        from_file: Callable[[BinaryIO], PreparedImage],
        settings: tuple,
    ) -> InspectedMedia:
        """Return how to get what `from_file` makes of a file. `measure` gives its source pixels and prepared bytes."""

        def prepare() -> PreparedImage:
            with self._cache_lock:
                prepared = self._cache.get(key)  # another request may have brought the same file meanwhile
            metrics.PIXEL_CACHE["miss" if prepared is None else "hit"].inc()
            if prepared is None:
                with _open(content) as file:
                    prepared = from_file(file)
            if prepared.pixels.nbytes <= self._cache.maxsize:
                with self._cache_lock:
                    self._cache[key] = prepared
            return prepared

        with _open(content) as file:
            key = (_digest_of(content, file), settings)
            with self._cache_lock:
                cached = self._cache.get(key)
            if cached is None:
                file.seek(0)
                return InspectedMedia(*measure(file), prepare)
        metrics.PIXEL_CACHE["hit"].inc()
        return InspectedMedia(0, cached.pixels.nbytes, lambda: cached)


def _content_of(source: FileSource, check_time: Callable[[], None]) -> bytes | Path:
    return read_data_uri(source, check_time) if isinstance(source, str) else source


def _digest_of(content: bytes | Path, file: BinaryIO) -> bytes:
    if isinstance(content, bytes):  # which `file_digest` would copy
        return hashlib.sha256(content).digest()
    return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]


def _open(content: bytes | Path) -> BinaryIO:
    if isinstance(content, bytes):
        return io.BytesIO(content)
    try:
        return content.open("rb")
    except (OSError, ValueError) as error:
        raise UnusableMediaError(f"cannot read the file: {error}") from error
