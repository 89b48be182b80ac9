"""The rows that decode together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trifocal_shard.rows import Row


@dataclass(frozen=True)
class VlmBatch:
    """For each row, its newest token and where that stands. All else about a row is in the row."""

    rows: list[Row]
    input_ids: np.ndarray  # [n]
    position_ids: np.ndarray  # [3, n] for every family: time, height and width, all equal in plain text

    def __post_init__(self) -> None:
        assert self.position_ids.shape == (3, len(self.rows)), self.position_ids.shape

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def from_rows(cls, rows: Sequence[Row] = ()) -> "VlmBatch":
        input_ids, position_ids = np.empty(len(rows), np.int32), np.empty((3, len(rows)), np.int32)
        for index, row in enumerate(rows):
            input_ids[index] = row.generated[-1]
            position_ids[:, index] = row.position_ids(len(row) - 1, len(row))[:, 0]
        return cls(list(rows), input_ids, position_ids)

    @classmethod
    def concatenate(cls, batches: Sequence["VlmBatch"]) -> "VlmBatch":
        return cls(
            [row for batch in batches for row in batch.rows],
            np.concatenate([batch.input_ids for batch in batches]),
            np.concatenate([batch.position_ids for batch in batches], axis=1),
        )

    def filter(self, kept: list[int]) -> "VlmBatch":
        return VlmBatch([self.rows[index] for index in kept], self.input_ids[kept], self.position_ids[:, kept])

    def advance(self, successors: list[tuple[int, Row]]) -> "VlmBatch":
        """The batch one token later. Each row comes with the index of the row that it was, or forked from."""
        rows = [row for _, row in successors]
        input_ids = np.array([row.generated[-1] for row in rows], np.int32)
        return VlmBatch(rows, input_ids, self.position_ids[:, [index for index, _ in successors]] + 1)


EMPTY_BATCH = VlmBatch.from_rows()
