"""The part of a video's sampling that belongs to a family: how many frames it takes, and which. It is free of torch."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class FrameRule:
    """Qwen's rule, which a family may replace. The fields are the defaults of a request's settings."""

    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768

    frames_per_step: ClassVar[int] = 2  # that are encoded together

    def count(self, seconds: float, fps: float) -> int:
        """Return how many frames a rate gives, before any limit."""
        return int(seconds * fps + 1e-3)

    def indexes(self, count: int, total: int, seconds: float, fps: float, max_frames: int) -> list[int]:
        """Choose `count` of a video's `total` frames. `fps` and `max_frames` are the settings that gave the count."""
        return evenly_spaced(total, count)


def evenly_spaced(total: int, count: int) -> list[int]:
    """Return `count` indexes from 0 to `total - 1`."""
    return np.linspace(0, total - 1, count).round().astype(int).tolist()
