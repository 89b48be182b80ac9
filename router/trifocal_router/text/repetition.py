"""Finds where an answer has fallen into a loop: vLLM's `repetition_detection`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import MAX_PATTERN_SIZE
from trifocal_router.ranges import Range


@dataclass(frozen=True)
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are one pattern, `min_count` times in a row. The sizes are in tokens."""

    max_pattern_size: int = 0  # 0 turns it off
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        Range(0, MAX_PATTERN_SIZE).check("repetition_detection.max_pattern_size", self.max_pattern_size, int)
        Range(0, self.max_pattern_size).check("repetition_detection.min_pattern_size", self.min_pattern_size, int)
        least_count = 2 if self.max_pattern_size else 0
        Range(least_count, 2**31).check("repetition_detection.min_count", self.min_count, int)


def read_repetition_detection(given: Any) -> RepetitionDetectionParams | None:
    if given is None or isinstance(given, RepetitionDetectionParams):
        return given
    names = [field.name for field in fields(RepetitionDetectionParams)]
    if not isinstance(given, Mapping) or any(name not in names for name in given):
        raise InvalidRequestError(f"`repetition_detection` must be an object with no fields but {', '.join(names)}")
    return RepetitionDetectionParams(**{name: value for name, value in given.items() if value is not None})


class RepetitionDetector:
    """Reads one choice's tokens, in order. A token costs a few operations on vectors, whatever the answer's length."""

    def __init__(self, params: RepetitionDetectionParams, max_tokens: int) -> None:
        sizes = np.arange(1, min(int(params.max_pattern_size), max_tokens) + 1)
        # By a pattern's size: the token so far back, and how many tokens in a row have equalled the one so far back.
        self._earlier = np.full(len(sizes), -1, np.int32)
        self._repeated = np.zeros(len(sizes), np.int32)
        never = max_tokens + 1
        needed = np.where(sizes >= params.min_pattern_size, sizes * (params.min_count - 1), never)
        self._needed = np.minimum(needed, never).astype(np.int32)

    def add(self, token_id: int) -> bool:
        """Take the next token, and return whether the answer now ends in a loop."""
        self._repeated += 1
        self._repeated *= self._earlier == token_id
        self._earlier[1:] = self._earlier[:-1]
        self._earlier[0] = token_id
        return bool((self._repeated >= self._needed).any())
