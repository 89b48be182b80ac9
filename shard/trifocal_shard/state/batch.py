"""The rows that decode together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trifocal_shard.state.row import Row


class Successors(NamedTuple):
    """What a commit made of a running row, if it did more than give it one token."""

    rows: Sequence[Row]  # itself if it goes on, none if it has ended, or new beams
    drafted_tokens: int = 0  # that it kept


@dataclass(frozen=True)
class VlmBatch:
    """Running rows, each with its newest token and that token's position. The next step starts from these.

    The position of a pending token is known at once. Its id is stale until the commit.
    """

    rows: list[Row]
    slots: np.ndarray  # [n]
    input_ids: np.ndarray  # [n]
    position_ids: np.ndarray  # M-RoPE, [3, n] for every family: time, height and width, all equal in plain text

    def __post_init__(self) -> None:
        assert self.position_ids.shape == (3, len(self.rows)), self.position_ids.shape

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def joining(cls, rows: Sequence[Row] = ()) -> "VlmBatch":
        """Return a batch of rows whose prompts have just been launched, and whose next tokens are pending."""
        position_ids = np.empty((3, len(rows)), np.int32)
        for index, row in enumerate(rows):
            position_ids[:, index : index + 1] = row.position_ids(len(row), len(row) + 1)
        return cls(list(rows), _slots_of(rows), np.zeros(len(rows), np.int32), position_ids)

    @classmethod
    def concatenate(cls, batches: Sequence["VlmBatch"]) -> "VlmBatch":
        return cls(
            [row for batch in batches for row in batch.rows],
            np.concatenate([batch.slots for batch in batches]),
            np.concatenate([batch.input_ids for batch in batches]),
            np.concatenate([batch.position_ids for batch in batches], axis=1),
        )

    def filter(self, kept: list[int]) -> "VlmBatch":
        if len(kept) == len(self.rows) and kept == sorted(kept):
            return self
        indexes = np.array(kept, np.intp)
        rows = [self.rows[index] for index in kept]
        return VlmBatch(rows, self.slots[indexes], self.input_ids[indexes], self.position_ids[:, indexes])

    def advance(self, has_stepped: np.ndarray | bool) -> "VlmBatch":  # [n], or one for all
        """Return the batch after a step's launch, which gives a pending token to each row that was in it."""
        return VlmBatch(self.rows, self.slots, self.input_ids, self.position_ids + np.int32(has_stepped))

    def commit(self, successors: Mapping[Row, Successors]) -> "VlmBatch":
        """Return the batch once its rows have been given their pending tokens."""
        if not successors:
            return VlmBatch(self.rows, self.slots, _newest_tokens(self.rows), self.position_ids)
        rows: list[Row] = []
        origins: list[int] = []
        position_ids = self.position_ids.copy()
        for index, row in enumerate(self.rows):
            if after := successors.get(row):
                rows += after.rows
                origins += [index] * len(after.rows)
                position_ids[:, index] += after.drafted_tokens
            else:
                rows.append(row)
                origins.append(index)
        return VlmBatch(rows, _slots_of(rows), _newest_tokens(rows), position_ids[:, origins])


def _slots_of(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.slot for row in rows], np.intp)


def _newest_tokens(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.generated[-1] for row in rows], np.int32)


EMPTY_BATCH = VlmBatch.joining()
