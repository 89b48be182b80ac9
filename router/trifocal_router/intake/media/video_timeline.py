"""Finds when each of a video's frames is shown. Headers often do not say: a browser's recording has no duration."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.frame_sampling import VideoTimeline
from trifocal_router.intake.media.video_stream import VideoStream

_MAX_REORDERING = 32  # places between a frame's turn to be decoded and its turn to be shown
_MAX_GAP_SECONDS = 10  # where the clock may jump, players take a longer gap for a jump


class IrregularTimestampsError(Exception):
    """A stream's packets do not tell which frames are shown when. Only decoding all of them does."""


class Keyframes(NamedTuple):
    """The packets at which the container says that decoding can start."""

    timestamps: np.ndarray  # [keyframes], sorted
    packet_numbers: np.ndarray  # [keyframes]


NO_KEYFRAMES = Keyframes(np.empty(0, np.int64), np.empty(0, np.int64))


def timeline_of_packets(stream: VideoStream) -> tuple[VideoTimeline, Keyframes]:
    """Read the timestamps of the packets. Only the start is decoded, since a recording may begin between keyframes."""
    timestamps = array("q")
    key_timestamps = array("q")
    key_numbers = array("q")
    opening: list[Any] = []  # the timestamps of the first frames that are decoded
    is_reordered = False
    latest_end = 0
    final_duration = 0
    ends_inside_packet = False
    for number, packet in enumerate(stream.packets):
        if packet.pts is None:
            raise IrregularTimestampsError
        is_reordered = is_reordered or bool(timestamps and packet.pts < timestamps[-1])
        hides_reordering = stream.codec.has_b_frames and not is_reordered  # perhaps: AVI cannot state it
        if not opening or (hides_reordering and number < _MAX_REORDERING):
            opening += [frame.pts for frame in stream.decode(packet)]
        if packet.is_discard:  # by an edit list
            continue
        final_duration = packet.duration or 0
        latest_end = max(latest_end, packet.pts + final_duration)
        if not packet.size:
            continue
        ends_inside_packet = packet.is_corrupt
        timestamps.append(packet.pts)
        if packet.is_keyframe:
            key_timestamps.append(packet.pts)
            key_numbers.append(number)
    if ends_inside_packet:
        timestamps.pop()

    if not opening or None in opening or opening != sorted(opening) or opening[0] not in timestamps:
        raise IrregularTimestampsError
    if not _is_one_sequence(np.asarray(timestamps)):
        raise IrregularTimestampsError
    shown = np.sort(timestamps)
    shown = shown[shown.searchsorted(opening[0]) :]
    keyframes = Keyframes(np.asarray(key_timestamps), np.asarray(key_numbers))
    clock_jumps = stream.clock_may_jump and (np.diff(shown) > float(_MAX_GAP_SECONDS / stream.time_base)).any()
    if clock_jumps or (np.diff(keyframes.timestamps) <= 0).any():
        raise IrregularTimestampsError

    # MP4's durations go by the order of decoding, so only its final packet's is that of the last frame.
    last_duration = final_duration if "mp4" in stream.format_name else latest_end - int(shown[-1])
    # These paint over earlier pictures, or with earlier colours, even in the frames that they call keyframes.
    if stream.codec.name == "apng" or stream.codec.pix_fmt == "pal8":
        keyframes = NO_KEYFRAMES
    return VideoTimeline(shown, last_duration, stream.time_base), keyframes


def timeline_of_frames(stream: VideoStream) -> VideoTimeline:
    """Decode every frame, and give each a timestamp, in the order in which they come."""
    stated: list[int | None] = []
    durations = []
    while frame := stream.next_frame():
        stated.append(frame.pts)
        durations.append(frame.duration or 0)
    if not stated:
        raise UnusableMediaError("it has no frames that can be decoded")

    max_gap = float(_MAX_GAP_SECONDS / stream.time_base)
    known = np.array([timestamp for timestamp in stated if timestamp is not None])
    steps = np.diff(known)
    has_one_clock = not stream.clock_may_jump and len(np.unique(known)) == len(stated)
    if has_one_clock and _is_one_sequence(known) and (steps > -max_gap).all():
        # AVI, for one, gives its times in the order of decoding.
        return VideoTimeline(np.sort(known), 0, stream.time_base)

    usual_duration = int(np.median(steps[steps > 0])) if (steps > 0).any() else stream.nominal_duration
    timestamps = _on_one_clock(_without_spikes(stated), [each or usual_duration for each in durations], max_gap)
    return VideoTimeline(np.array(timestamps), 0, stream.time_base)


def _without_spikes(stated: list[Any]) -> list[int | None]:
    """Forget each timestamp that is ahead of the next, if its neighbours agree with each other."""
    kept = list(stated)
    for index in range(1, len(stated) - 1):
        before, timestamp, after = stated[index - 1 : index + 2]
        if None not in (before, timestamp, after) and before < after < timestamp:
            kept[index] = None
    return kept


def _on_one_clock(stated: list[int | None], durations: list[int], max_gap: float) -> list[int]:
    """Put a frame right after the one before if it has no timestamp, or if the clock jumps, as in joined recordings."""
    timestamps = [stated[0] or 0]
    shift = 0
    for timestamp, duration_before in zip(stated[1:], durations, strict=False):
        follows_at = timestamps[-1] + duration_before
        if timestamp is not None and not 0 < timestamp + shift - timestamps[-1] <= max_gap:
            shift = follows_at - timestamp
        timestamps.append(follows_at if timestamp is None else timestamp + shift)
    return timestamps


def _is_one_sequence(timestamps: np.ndarray) -> bool:
    """Return whether timestamps advance, apart from the reordering that codecs do."""
    if len(timestamps) > 1 and timestamps.min() == timestamps.max():
        return False
    moves = np.argsort(timestamps, kind="stable") - np.arange(len(timestamps))
    return bool(np.abs(moves).max() <= _MAX_REORDERING)
