"""Samples a clip from a video file. The frames are those of a plain decode from start to end, found with less work."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import Any, BinaryIO, TypeVar

import av
from av.video.frame import PictureType
from PIL import Image

from trifocal_models.processor import Clip, UnusableMediaError
from trifocal_models.vision.frame_rule import FrameRule
from trifocal_router.intake.media.frame_lists import in_first_shape
from trifocal_router.intake.media.frame_sampling import VideoTimeline, sample
from trifocal_router.intake.media.video_display import Display
from trifocal_router.intake.media.video_stream import VideoStream, open_stream
from trifocal_router.intake.media.video_timeline import (
    NO_KEYFRAMES,
    IrregularTimestampsError,
    Keyframes,
    timeline_of_frames,
    timeline_of_packets,
)
from trifocal_router.request import FrameSampling

T = TypeVar("T")


class _FalseKeyframeError(Exception):
    """Decoding cannot start at a packet that is marked as a keyframe: it is damaged, or needs earlier frames."""


def read_clip(
    file: BinaryIO, sampling: FrameSampling, rule: FrameRule, max_source_pixels: int, use: Callable[[Clip], T]
) -> T:
    """Return what `use` makes of a clip sampled from a file. The frames are decoded as it reads them.

    If the packets' timestamps turn out to be wrong meanwhile, it is interrupted, and called again with the right clip.
    """
    video = _VideoFile(file, max_source_pixels)
    try:
        with suppress(IrregularTimestampsError):
            timeline, keyframes = video.read(timeline_of_packets)
            samples = sample(timeline, sampling, rule)
            with closing(video.pictures_by_timestamp(samples.timestamps, keyframes)) as pictures:
                return use(Clip(in_first_shape(pictures), samples.times, samples.fps))
        timeline = video.read(timeline_of_frames)
        samples = sample(timeline, sampling, rule)
        with closing(video.pictures_by_order(samples.timestamps, timeline)) as pictures:
            return use(Clip(in_first_shape(pictures), samples.times, samples.fps))
    except (av.FFmpegError, OSError) as error:
        raise UnusableMediaError(f"it cannot be decoded: {error.strerror}") from error


class _VideoFile:
    """Makes passes through a file, each with a fresh decoder."""

    def __init__(self, file: BinaryIO, max_source_pixels: int) -> None:
        self._file = file
        self._max_source_pixels = max_source_pixels
        self._display = Display()

    def read(self, reader: Callable[[VideoStream], T]) -> T:
        with open_stream(self._file, self._max_source_pixels) as stream:
            return reader(stream)

    def pictures_by_timestamp(self, wanted: list[int], keyframes: Keyframes) -> Generator[Image.Image, None, None]:
        """Yield the picture at each timestamp. After one false keyframe, nothing more is skipped."""
        done = 0
        with suppress(_FalseKeyframeError), open_stream(self._file, self._max_source_pixels) as stream:
            for frame in _frames_at(stream, wanted, keyframes):
                yield self._display.picture(frame, stream)
                done += 1
            return
        del stream  # with its decoder's memory
        yield from self.pictures_by_timestamp(wanted[done:], NO_KEYFRAMES)

    def pictures_by_order(self, wanted: list[int], timeline: VideoTimeline) -> Generator[Image.Image, None, None]:
        """Yield the picture at each timestamp of a timeline that has one for every decoded frame."""
        with open_stream(self._file, self._max_source_pixels) as stream:
            frame = None
            decoded = 0
            for index in timeline.timestamps.searchsorted(wanted):
                while decoded <= index:
                    frame = stream.next_frame()
                    decoded += 1
                if frame is None:
                    raise UnusableMediaError("it cannot be decoded: frames are missing")
                yield self._display.picture(frame, stream)


def _frames_at(stream: VideoStream, wanted: list[int], keyframes: Keyframes) -> Iterator[av.VideoFrame]:
    """Yield the frame that is on the screen at each timestamp: its own, or if that is lost, the one before."""
    shown: Any = None
    upcoming = None
    for timestamp in wanted:
        key = int(keyframes.timestamps.searchsorted(timestamp, side="right")) - 1
        if shown and key >= 0 and keyframes.packet_numbers[key] > stream.packets_read:
            shown = _start_at_keyframe(stream, int(keyframes.packet_numbers[key]), int(keyframes.timestamps[key]))
            upcoming = None
        shown = shown or _frame_after(None, stream)
        while shown.pts < timestamp:
            upcoming = upcoming or _frame_after(shown, stream)
            if upcoming.pts > timestamp:
                break
            shown = upcoming
            upcoming = None
        yield shown
    following = upcoming or stream.next_frame()
    if following and following.pts is not None and following.pts < shown.pts:  # so `shown` was not the last after all
        raise IrregularTimestampsError


def _frame_after(previous: Any, stream: VideoStream) -> Any:
    """Return the next frame, which the timeline promises."""
    frame = stream.next_frame()
    if frame is None or frame.pts is None or (previous and frame.pts < previous.pts):
        raise IrregularTimestampsError
    return frame


def _start_at_keyframe(stream: VideoStream, packet_number: int, timestamp: int) -> av.VideoFrame:
    """Skip to a packet, and return its frame if the decoder agrees that it is whole and needs no earlier one."""
    stream.skip_to(packet_number)
    frame = stream.next_frame()
    while frame and frame.pts is not None and frame.pts < timestamp:  # in an open GOP, these refer to the one before
        frame = stream.next_frame()
    if not frame or frame.pts != timestamp or frame.is_corrupt:
        raise _FalseKeyframeError
    if not frame.key_frame or frame.pict_type != PictureType.I:
        raise _FalseKeyframeError
    return frame
