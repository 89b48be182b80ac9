"""Chooses the frames of a video that the model sees. Nothing here reads a file."""

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from trifocal_models.processor import UnusableMediaError
from trifocal_models.vision.frame_rule import FrameRule
from trifocal_router.request import FrameSampling

_STILL_SECONDS = 1 / 25  # of a video of one frame, which does not say how long it is
_ROUNDING_SECONDS = Fraction(1, 2000)  # of a timestamp, in containers that count milliseconds
_MAX_JITTER_SECONDS = 0.05  # of frames that count as having a constant rate
_MIN_PAUSE_SECONDS = 0.5  # at the end of a video. Muxers guess the last frame's duration, or pad it to the sound's end.


class VideoTimeline(NamedTuple):
    """When a player shows each of a file's frames."""

    timestamps: np.ndarray  # [frames], sorted
    last_duration: int  # 0 if it is not known
    time_base: Fraction  # the seconds in a unit of those


class SampledFrames(NamedTuple):
    """The frames that were chosen from a file."""

    timestamps: list[int]  # a frame that is shown for long may be there several times
    times: list[float]  # in seconds from the first frame
    fps: float


def within_budget(sampling: FrameSampling, rule: FrameRule, affordable: int) -> FrameSampling:
    """Return the sampling with a `max_frames` that the server can afford, or refuse one that needs more frames."""
    if not affordable:
        raise UnusableMediaError("--max-video-tokens is too low for even one frame of this model's")
    for name, count in ("min_frames", sampling.min_frames), ("num_frames", sampling.num_frames):
        if count and count > affordable:
            raise UnusableMediaError(f"`{name}` is {count}, but --max-video-tokens allows only {affordable} frames")
    asked = sampling.max_frames or sampling.num_frames or max(rule.max_frames, sampling.min_frames or 0)
    return replace(sampling, max_frames=min(asked, affordable))


def most_frames(sampling: FrameSampling, available: int) -> int:
    """Return how many of so many frames may be taken."""
    return min(available, sampling.max_frames or available, sampling.num_frames or available)


def sample(timeline: VideoTimeline, sampling: FrameSampling, rule: FrameRule) -> SampledFrames:
    """Choose frames at even steps of time, from a video's start to its end."""
    if _has_constant_rate(timeline):
        return _sample_constant_rate(timeline, sampling, rule)
    return _sample_variable_rate(timeline, sampling, rule)


def _has_constant_rate(timeline: VideoTimeline) -> bool:
    timestamps = timeline.timestamps
    if timestamps[0] == timestamps[-1]:
        return True
    even, interval = np.linspace(timestamps[0], timestamps[-1], len(timestamps), retstep=True)
    jitter = np.abs(timestamps - even).max()
    unit = float(timeline.time_base)
    ends_in_pause = timeline.last_duration > interval + _MIN_PAUSE_SECONDS / unit
    return jitter <= min(interval, _MAX_JITTER_SECONDS / unit) and not ends_in_pause


def _sample_constant_rate(timeline: VideoTimeline, sampling: FrameSampling, rule: FrameRule) -> SampledFrames:
    """Choose by index, as transformers does. Each sample has its frame's own time."""
    total = len(timeline.timestamps)
    first = int(timeline.timestamps[0])

    def seconds_at(timestamp: int) -> float:
        return float((timestamp - first) * timeline.time_base)

    fps = sampling.fps or rule.fps
    duration = _duration(timeline)
    count = _frame_count(sampling, rule, duration, total)
    max_frames = sampling.num_frames or sampling.max_frames or rule.max_frames
    chosen = timeline.timestamps[rule.indexes(count, total, duration, fps, max_frames)].tolist()
    return SampledFrames(chosen, [seconds_at(timestamp) for timestamp in chosen], count / duration)


def _duration(timeline: VideoTimeline) -> float:
    """Return the seconds of a video of a constant rate, whose last frame is shown for as long as the others are."""
    total = len(timeline.timestamps)
    span = int(timeline.timestamps[-1] - timeline.timestamps[0]) * timeline.time_base
    if not span:
        return float(timeline.last_duration * timeline.time_base) or _STILL_SECONDS
    rate = (total - 1) / span
    whole_rate = round(rate)
    if whole_rate and abs(Fraction(total - 1, whole_rate) - span) <= _ROUNDING_SECONDS:
        return total / whole_rate
    return float(total / rate)


def _sample_variable_rate(timeline: VideoTimeline, sampling: FrameSampling, rule: FrameRule) -> SampledFrames:
    """Choose the frame that is on the screen at each instant. The video counts as one of its own highest rate."""
    unit = float(timeline.time_base)
    offsets = timeline.timestamps - timeline.timestamps[0]
    intervals = np.diff(offsets)
    shortest = int(intervals[intervals > 0].min())
    pause = timeline.last_duration if timeline.last_duration * unit > _MIN_PAUSE_SECONDS else 0
    end = int(offsets[-1]) + max(pause, shortest)
    count = _frame_count(sampling, rule, end * unit, available=round(end / shortest))
    instants = np.linspace(0, end - shortest, count)
    indexes = offsets.searchsorted(instants, side="right") - 1
    return SampledFrames(timeline.timestamps[indexes].tolist(), (instants * unit).tolist(), count / (end * unit))


def _frame_count(sampling: FrameSampling, rule: FrameRule, seconds: float, available: int) -> int:
    """Return how many frames to take. Given both `fps` and `num_frames`, it is the fewer, as in vLLM."""
    most = most_frames(sampling, available)
    if sampling.num_frames and not sampling.fps:
        return most
    at_rate = rule.count(seconds, sampling.fps or rule.fps)
    count = min(max(at_rate, sampling.min_frames or rule.min_frames), most)
    if count == sampling.num_frames or count <= (sampling.min_frames or 1):
        return count
    return count - count % rule.frames_per_step
