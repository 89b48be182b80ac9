"""The rows that decode together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trifocal_shard.state.row import Row


class Successors(NamedTuple):
    """What a step made of a running row."""

    rows: Sequence[Row]  # itself if it goes on, none if it has ended, or new beams
    new_tokens: int


@dataclass(frozen=True)
class VlmBatch:
    """Running rows, each with its newest token and that token's position. The next step starts from these."""

    rows: list[Row]
    input_ids: np.ndarray  # [n]
    position_ids: np.ndarray  # M-RoPE, [3, n] for every family: time, height and width, all equal in plain text

    def __post_init__(self) -> None:
        assert self.position_ids.shape == (3, len(self.rows)), self.position_ids.shape

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def from_rows(cls, rows: Sequence[Row] = ()) -> "VlmBatch":
        position_ids = np.empty((3, len(rows)), np.int32)
        for index, row in enumerate(rows):
            position_ids[:, index : index + 1] = row.position_ids(len(row) - 1, len(row))
        return cls(list(rows), _newest_tokens(rows), position_ids)

    @classmethod
    def concatenate(cls, batches: Sequence["VlmBatch"]) -> "VlmBatch":
        return cls(
            [row for batch in batches for row in batch.rows],
            np.concatenate([batch.input_ids for batch in batches]),
            np.concatenate([batch.position_ids for batch in batches], axis=1),
        )

    def filter(self, kept: list[int]) -> "VlmBatch":
        return VlmBatch([self.rows[index] for index in kept], self.input_ids[kept], self.position_ids[:, kept])

    def advance(self, successors: Mapping[Row, Successors]) -> "VlmBatch":
        """Return the batch after a step. Rows that were not in the step stay as they are."""
        rows: list[Row] = []
        origins: list[int] = []
        new_tokens: list[int] = []
        for index, row in enumerate(self.rows):
            after = successors.get(row) or Successors([row], new_tokens=0)
            for successor in after.rows:
                rows.append(successor)
                origins.append(index)
                new_tokens.append(after.new_tokens)
        position_ids = self.position_ids[:, origins] + np.array(new_tokens, np.int32)
        return VlmBatch(rows, _newest_tokens(rows), position_ids)


def _newest_tokens(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.generated[-1] for row in rows], np.int32)


EMPTY_BATCH = VlmBatch.from_rows()
