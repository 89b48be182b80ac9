"""Reads a request's images and videos, and has the model's processor prepare those that are not in the pixel cache."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from trifocal_models.processor import PreparedImage, Processor, UnusableMediaError
from trifocal_router.intake.media.data_uri import is_frame_list, read_data_uri
from trifocal_router.intake.media.files import PixelKey, digest_of, open_content
from trifocal_router.intake.media.frame_lists import FrameFiles, clip_of_images, read_frame_files
from trifocal_router.intake.media.frame_sampling import within_budget
from trifocal_router.intake.media.images import check_size, open_image, pixels_held, upright_rgb
from trifocal_router.intake.media.pixel_cache import PixelCache
from trifocal_router.intake.media.video_job import VideoJob
from trifocal_router.options import Options
from trifocal_router.request import FileSource, ImageItem, MediaItem, VideoItem

_BYTES_PER_VIDEO_TOKEN = 6144  # at most: two frames of 32 by 32 pixels


class InspectedMedia(NamedTuple):
    """An image or a video of which only the header has been read: what preparing it will take, and how to do it."""

    source_pixels: int  # that `prepare` holds at a time; 0 if it is in the pixel cache
    prepared_bytes: int  # about
    prepare: Callable[[], PreparedImage]


class MediaPreparer:
    """Turns an image or a video into pixels, placeholder tokens and positions. Several threads may call it."""

    def __init__(self, processor: Processor, options: Options, on_cpu: bool) -> None:
        device = "cpu" if on_cpu else "cuda"
        self.cache = PixelCache(options.pixel_cache_bytes(device))
        self._processor = processor
        self._max_source_pixels = options.max_source_pixels
        self._max_video_tokens = options.video_token_limit(device)
        if Image.MAX_IMAGE_PIXELS:  # Pillow has a limit too, which must not be the lower one
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, options.max_source_pixels)

    def inspect(self, item: MediaItem, cache_salt: bytes, check_time: Callable[[], None]) -> InspectedMedia | VideoJob:
        """Read the header of an item whose source is no URL. `check_time` raises to stop long work.

        A video file, or a list of frames' files, that is not in the cache gives a job for the worker process.
        """
        if isinstance(item, ImageItem):
            return self._inspect_image(item, cache_salt, check_time)
        return self._inspect_video(item, cache_salt, check_time)

    def _inspect_image(self, item: ImageItem, cache_salt: bytes, check_time: Callable[[], None]) -> InspectedMedia:
        limit = self._max_source_pixels
        source = item.source

        def sizes_of(image: Image.Image) -> tuple[int, int]:
            check_size(image, limit)
            return pixels_held(image), self._processor.prepared_bytes(*image.size, item.limits)

        def prepare(image: Image.Image) -> PreparedImage:
            return self._processor.prepare(upright_rgb(image, limit), item.limits)

        def from_file() -> PreparedImage:
            with open_content(content) as file:
                return prepare(open_image(file, limit))

        if isinstance(source, Image.Image):
            return InspectedMedia(*sizes_of(source), partial(prepare, source))
        content = _content_of(source, check_time)
        key = PixelKey(digest_of(content), (item.limits,), cache_salt)
        if cached := self.cache.get(key):
            return _already_prepared(cached)
        with open_content(content) as file:
            sizes = sizes_of(open_image(file, limit))
        return InspectedMedia(*sizes, partial(self.cache.get_or_make, key, from_file))

    def _inspect_video(
        self, video: VideoItem, cache_salt: bytes, check_time: Callable[[], None]
    ) -> InspectedMedia | VideoJob:
        limit = self._max_source_pixels
        source = video.source
        sampling = within_budget(video.sampling, self._max_video_tokens)
        prepared_bytes = self._max_video_tokens * _BYTES_PER_VIDEO_TOKEN

        if not isinstance(source, FileSource):
            clip = clip_of_images(source, video.times, sampling, limit, check_time)
            return InspectedMedia(
                max(1, source[0].width * source[0].height),
                prepared_bytes,
                lambda: self._processor.prepare_video(clip, self._max_video_tokens, video.limits),
            )
        content: bytes | Path | FrameFiles
        if isinstance(source, str) and is_frame_list(source):
            content = read_frame_files(source, video.times, sampling, check_time)
            digest = digest_of(b"".join(map(digest_of, content.files)))
            key = PixelKey(digest, (video.limits, content.chosen), cache_salt)
        else:
            if video.times is not None:
                raise UnusableMediaError("`frames_indices` is for frames that are sampled already, and not for a file")
            content = _content_of(source, check_time)
            key = PixelKey(digest_of(content), (video.limits, sampling), cache_salt)
        if cached := self.cache.get(key):
            return _already_prepared(cached)
        return VideoJob(content, key, sampling, video.limits, self._max_video_tokens, limit, prepared_bytes)


def _already_prepared(image: PreparedImage) -> InspectedMedia:
    return InspectedMedia(0, image.pixels.nbytes, lambda: image)


def _content_of(source: FileSource, check_time: Callable[[], None]) -> bytes | Path:
    if isinstance(source, str):
        return read_data_uri(source, check_time)
    return source.absolute() if isinstance(source, Path) else source  # a worker process has its own working folder
