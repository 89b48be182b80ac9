"""Samples frames from a video. Only the frames between a keyframe and a sampled one are ever decoded."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from trifocal_models.processor import Clip, UnusableMediaError
from trifocal_router.intake.media.images import upright_rgb

DEFAULT_FPS = 2.0
_LEAST_FRAMES = 4
_MP4_BOXES = b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip"


def clip_of_frames(
    frames: Sequence[Image.Image], times: Sequence[float] | None, fps: float, most: int, max_source_pixels: int
) -> Clip:
    """The caller has sampled these. All are used, unless they are too many."""
    if not len(frames):
        raise UnusableMediaError("it has no frames")
    chosen = _spread(len(frames), min(len(frames), most))
    seconds = [times[index] if times else index / fps for index in chosen]
    return Clip(
        (upright_rgb(frames[index], max_source_pixels) for index in chosen), seconds, fps * len(chosen) / len(frames)
    )


@contextmanager
def opened_clip(
    file: BinaryIO, fps: float, most: int, max_source_pixels: int, check_time: Callable[[], None]
) -> Iterator[Clip]:
    import av  # here, since FFmpeg takes memory and time that a server without video should not pay

    # The format is named, or FFmpeg would also take playlists, and open the files and URLs in them.
    head = file.read(8)
    kind = "mov" if head[4:] in _MP4_BOXES else "matroska" if head[:4] == b"\x1a\x45\xdf\xa3" else None
    if kind is None:
        raise UnusableMediaError("it is neither MP4 nor WebM")
    file.seek(0)
    try:
        with av.open(file, "r", format=kind, metadata_errors="ignore") as container:
            if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                raise UnusableMediaError("it has no video stream that can be decoded")
            yield _sampled(container, stream, fps, most, max_source_pixels, check_time)
    except (av.FFmpegError, OSError) as error:
        raise UnusableMediaError(f"it cannot be decoded: {error.strerror}") from error


def _sampled(
    container: Any, stream: Any, fps: float, most: int, max_source_pixels: int, check_time: Callable[[], None]
) -> Clip:
    if stream.width * stream.height > max_source_pixels:
        raise UnusableMediaError(f"its frames have more than {max_source_pixels:,} pixels (--max-source-pixels)")
    stream.codec_context.options = {"max_pixels": str(max_source_pixels)}
    # The packets say when the frames are. Headers often do not: a browser's recording has no duration.
    every, keys = array("q"), array("q")
    for packet in container.demux(stream):
        if packet.pts is not None and not packet.is_discard:
            every.append(packet.pts)
        if packet.pts is not None and packet.is_keyframe:
            keys.append(packet.pts)
    if not every or not keys:
        raise UnusableMediaError("it has no frames")
    stamps, total = np.sort(every), len(every)
    duration = float(int(stamps[-1] - stamps[0]) * stream.time_base) * total / max(1, total - 1) or 1 / fps
    count = int(min(max(duration * fps + 1e-3, _LEAST_FRAMES), most, total))
    wanted = stamps[_spread(total, max(1, count - count % 2))].tolist()  # frames are encoded in pairs
    times = [float((stamp - int(stamps[0])) * stream.time_base) for stamp in wanted]
    return Clip(_frames_at(container, stream, wanted, np.sort(keys), check_time), times, len(wanted) / duration)


def _frames_at(
    container: Any, stream: Any, stamps: list[int], keys: np.ndarray, check_time: Callable[[], None]
) -> Iterator[Image.Image]:
    decoded: Iterator[Any] = iter(())
    frame = None
    for stamp in stamps:
        key = int(keys[max(0, int(keys.searchsorted(stamp, side="right")) - 1)])
        if frame is None or frame.pts < key:
            container.seek(key, stream=stream)
            decoded, frame = container.decode(stream), None
        while frame is None or frame.pts < stamp:
            check_time()
            frame = next((later for later in decoded if later.pts is not None), None)
            if frame is None:
                raise UnusableMediaError("it cannot be decoded: frames are missing")
        yield _as_shown(frame, float(stream.sample_aspect_ratio or 1))


def _as_shown(frame: Any, pixel_aspect: float) -> Image.Image:
    image = frame.to_image(width=max(1, round(frame.width * min(pixel_aspect, 4))), height=frame.height)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _spread(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, count).round().astype(int).tolist()
