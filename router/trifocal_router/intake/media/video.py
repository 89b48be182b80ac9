"""Samples frames from a video. Only the frames between a keyframe and a sampled one are ever decoded."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from trifocal_models.processor import Clip, UnusableMediaError
from trifocal_router.intake.media.images import upright_rgb

DEFAULT_FPS = 2.0
_MIN_FRAMES = 4
_MAX_PIXEL_ASPECT = 4
_MP4_BOXES = b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip"
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"


class _Timestamps(NamedTuple):
    """The presentation timestamps of a stream, sorted, in units of its time base."""

    frames: np.ndarray  # [frames]
    keyframes: np.ndarray  # [keyframes]


def clip_of_frames(
    frames: Sequence[Image.Image], times: Sequence[float] | None, fps: float, max_frames: int, max_source_pixels: int
) -> Clip:
    """Return a clip of frames that the caller has sampled. All are used, unless they are too many."""
    if not len(frames):
        raise UnusableMediaError("it has no frames")
    chosen = _evenly_spaced(len(frames), min(len(frames), max_frames))
    images = (upright_rgb(frames[index], max_source_pixels) for index in chosen)
    seconds = [times[index] if times else index / fps for index in chosen]
    return Clip(images, seconds, fps * len(chosen) / len(frames))


@contextmanager
def open_clip(file: BinaryIO, fps: float, max_frames: int, max_source_pixels: int) -> Iterator[Clip]:
    """Yield a clip sampled from an MP4 or WebM file. Its frames are decoded as they are read, inside the block."""
    import av  # here, since FFmpeg takes memory and time that a server without video should not pay

    try:
        with av.open(file, "r", format=_container_format(file), metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise UnusableMediaError("it has no video stream that can be decoded")
            _limit_frame_size(stream, max_source_pixels)
            yield _sample_clip(container, stream, fps, max_frames)
    except (av.FFmpegError, OSError) as error:
        raise UnusableMediaError(f"it cannot be decoded: {error.strerror}") from error


def _container_format(file: BinaryIO) -> str:
    """Return FFmpeg's name for the file's format.

    Left to guess, FFmpeg would also take playlists, and open the files and URLs in them.
    """
    head = file.read(8)
    file.seek(0)
    if head[4:] in _MP4_BOXES:
        return "mov"
    if head.startswith(_MATROSKA_MAGIC):
        return "matroska"
    raise UnusableMediaError("it is neither MP4 nor WebM")


def _limit_frame_size(stream: Any, max_source_pixels: int) -> None:
    """Refuse frames that the header says are too large, and have the decoder refuse any that turn out to be."""
    if stream.width * stream.height > max_source_pixels:
        raise UnusableMediaError(f"its frames have more than {max_source_pixels:,} pixels (--max-source-pixels)")
    stream.codec_context.options = {"max_pixels": str(max_source_pixels)}


def _sample_clip(container: Any, stream: Any, fps: float, max_frames: int) -> Clip:
    timestamps = _read_timestamps(container, stream)
    total = len(timestamps.frames)
    first = int(timestamps.frames[0])
    last = int(timestamps.frames[-1])

    def seconds_at(timestamp: int) -> float:
        return float((timestamp - first) * stream.time_base)

    # The last frame is shown for as long as the others are on average.
    duration = seconds_at(last) * total / max(1, total - 1)
    if not duration:
        duration = 1 / fps
    count = max(duration * fps + 1e-3, _MIN_FRAMES)
    count = int(min(count, max_frames, total))
    count = max(1, count - count % 2)  # frames are encoded in pairs
    wanted = timestamps.frames[_evenly_spaced(total, count)].tolist()
    images = _decode_frames(container, stream, wanted, timestamps.keyframes)
    return Clip(images, [seconds_at(timestamp) for timestamp in wanted], count / duration)


def _read_timestamps(container: Any, stream: Any) -> _Timestamps:
    """Read from the packets when the frames are. Headers often do not say: a browser's recording has no duration."""
    frames = array("q")
    keyframes = array("q")
    for packet in container.demux(stream):
        if packet.pts is None:
            continue
        if not packet.is_discard:
            frames.append(packet.pts)
        if packet.is_keyframe:
            keyframes.append(packet.pts)
    if not frames or not keyframes:
        raise UnusableMediaError("it has no frames")
    return _Timestamps(np.sort(frames), np.sort(keyframes))


def _decode_frames(container: Any, stream: Any, wanted: list[int], keyframes: np.ndarray) -> Iterator[Image.Image]:
    """Yield the frame at each wanted timestamp, seeking whenever a keyframe lies between one and the next."""
    decoded: Iterator[Any] = iter(())
    frame = None
    for timestamp in wanted:
        keyframes_before = int(keyframes.searchsorted(timestamp, side="right"))
        keyframe = int(keyframes[max(0, keyframes_before - 1)])
        if frame is None or frame.pts < keyframe:
            container.seek(keyframe, stream=stream)
            decoded = container.decode(stream)
            frame = None
        while frame is None or frame.pts < timestamp:
            frame = next((later for later in decoded if later.pts is not None), None)
            if frame is None:
                raise UnusableMediaError("it cannot be decoded: frames are missing")
        yield _as_displayed(frame, float(stream.sample_aspect_ratio or 1))


def _as_displayed(frame: Any, pixel_aspect: float) -> Image.Image:
    """Return the frame as a player shows it: with square pixels, and rotated as the file says."""
    width = max(1, round(frame.width * min(pixel_aspect, _MAX_PIXEL_ASPECT)))
    rgb = frame.to_ndarray(format="rgb24", width=width, height=frame.height)  # `to_image` would copy twice
    image = Image.fromarray(rgb)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _evenly_spaced(total: int, count: int) -> list[int]:
    """Return `count` indexes from 0 to `total - 1`."""
    return np.linspace(0, total - 1, count).round().astype(int).tolist()
