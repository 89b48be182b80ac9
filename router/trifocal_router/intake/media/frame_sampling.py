"""Chooses the frames of a video that the model sees. Nothing here reads a file."""

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from trifocal_models.processor import UnusableMediaError
from trifocal_router.request import FrameSampling

DEFAULT_FPS = 2.0
_DEFAULT_MIN_FRAMES = 4
_DEFAULT_MAX_FRAMES = 768
_MIN_TOKENS_PER_FRAME = 32  # a long video gets fewer frames, rather than frames too small to show anything
_MAX_JITTER_SECONDS = 0.05  # of frames that count as having a constant rate
_MIN_PAUSE_SECONDS = 0.5  # at the end of a video. Muxers guess the last frame's duration, or pad it to the sound's end.


class Timeline(NamedTuple):
    """When a player shows each of a file's frames."""

    timestamps: np.ndarray  # [frames], sorted
    last_duration: int  # 0 if it is not known
    time_base: Fraction  # the seconds in a unit of those


class Samples(NamedTuple):
    """The frames that were chosen from a file."""

    timestamps: list[int]  # a frame that is shown for long may be there several times
    times: list[float]  # in seconds from the first frame
    fps: float


def within_budget(sampling: FrameSampling, max_video_tokens: int) -> FrameSampling:
    """Return the sampling with a `max_frames` that the server can afford, or refuse one that needs more frames."""
    affordable = max_video_tokens // _MIN_TOKENS_PER_FRAME
    for name, count in ("min_frames", sampling.min_frames), ("num_frames", sampling.num_frames):
        if count and count > affordable:
            raise UnusableMediaError(f"`{name}` is {count}, but --max-video-tokens allows only {affordable} frames")
    asked = sampling.max_frames or sampling.num_frames or max(_DEFAULT_MAX_FRAMES, sampling.min_frames or 0)
    return replace(sampling, max_frames=min(asked, affordable))


def most_frames(sampling: FrameSampling, available: int) -> int:
    """Return how many of so many frames may be taken."""
    return min(available, sampling.max_frames or available, sampling.num_frames or available)


def evenly_spaced(total: int, count: int) -> list[int]:
    """Return `count` indexes from 0 to `total - 1`."""
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def sample(timeline: Timeline, sampling: FrameSampling) -> Samples:
    """Choose frames at even steps of time, from a video's start to its end."""
    if _has_constant_rate(timeline):
        return _sample_constant_rate(timeline, sampling)
    return _sample_variable_rate(timeline, sampling)


def _has_constant_rate(timeline: Timeline) -> bool:
    timestamps = timeline.timestamps
    if timestamps[0] == timestamps[-1]:
        return True
    even, interval = np.linspace(timestamps[0], timestamps[-1], len(timestamps), retstep=True)
    jitter = np.abs(timestamps - even).max()
    unit = float(timeline.time_base)
    ends_in_pause = timeline.last_duration > interval + _MIN_PAUSE_SECONDS / unit
    return jitter <= min(interval, _MAX_JITTER_SECONDS / unit) and not ends_in_pause


def _sample_constant_rate(timeline: Timeline, sampling: FrameSampling) -> Samples:
    """Choose by index, as transformers does. Each sample has its frame's own time."""
    total = len(timeline.timestamps)
    first = int(timeline.timestamps[0])

    def seconds_at(timestamp: int) -> float:
        return float((timestamp - first) * timeline.time_base)

    # The last frame is shown for as long as the others are.
    duration = seconds_at(int(timeline.timestamps[-1])) * total / max(1, total - 1)
    if not duration:
        duration = 1 / (sampling.fps or DEFAULT_FPS)
    count = _frame_count(sampling, duration, total)
    chosen = timeline.timestamps[evenly_spaced(total, count)].tolist()
    return Samples(chosen, [seconds_at(timestamp) for timestamp in chosen], count / duration)


def _sample_variable_rate(timeline: Timeline, sampling: FrameSampling) -> Samples:
    """Choose the frame that is on the screen at each instant. The video counts as one of its own highest rate."""
    unit = float(timeline.time_base)
    offsets = timeline.timestamps - timeline.timestamps[0]
    intervals = np.diff(offsets)
    shortest = int(intervals[intervals > 0].min())
    pause = timeline.last_duration if timeline.last_duration * unit > _MIN_PAUSE_SECONDS else 0
    end = int(offsets[-1]) + max(pause, shortest)
    count = _frame_count(sampling, end * unit, available=round(end / shortest))
    instants = np.linspace(0, end - shortest, count)
    indexes = offsets.searchsorted(instants, side="right") - 1
    return Samples(timeline.timestamps[indexes].tolist(), (instants * unit).tolist(), count / (end * unit))


def _frame_count(sampling: FrameSampling, seconds: float, available: int) -> int:
    """Return how many frames to take. Given both `fps` and `num_frames`, it is the fewer, as in vLLM."""
    most = most_frames(sampling, available)
    if sampling.num_frames and not sampling.fps:
        return most
    at_rate = seconds * (sampling.fps or DEFAULT_FPS) + 1e-3
    count = int(min(max(at_rate, sampling.min_frames or _DEFAULT_MIN_FRAMES), most))
    if count == sampling.num_frames or count <= (sampling.min_frames or 1):
        return count
    return count - count % 2  # frames are encoded in pairs
