"""Lays a step's integers out on the host, so that they reach the device in one copy."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trifocal_kernels.operands import AttentionMetadata
from trifocal_models.layers.decoder import ForwardBatch
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.rows import Chunk
from trifocal_shard.scheduling.batch import VlmBatch

_ALIGNMENT = 4  # integers. Triton compiles anew for a pointer that is not on 16 bytes.


class StepInputs(NamedTuple):
    input_ids: np.ndarray  # [tokens]
    position_ids: np.ndarray  # [3, tokens]
    slots: np.ndarray  # [tokens]
    query_starts: np.ndarray  # [rows + 1]
    key_counts: np.ndarray  # [rows]
    page_table: np.ndarray  # [rows, pages]
    image_tokens: np.ndarray  # [image tokens]

    @classmethod
    def of(cls, batch: VlmBatch, chunks: list[Chunk]) -> "StepInputs":
        """The batch's tokens come first, and then the chunks'."""
        rows = batch.rows + [chunk.row for chunk in chunks]
        query_counts = np.array([1] * len(batch) + [chunk.stop - chunk.start for chunk in chunks])
        query_starts = np.concatenate([[0], query_counts.cumsum()])
        computed = np.array([row.computed for row in rows])
        page_table = np.zeros((len(rows), max(len(row.pages) for row in rows)), np.int32)
        for index, row in enumerate(rows):
            page_table[index, : len(row.pages)] = row.pages
        owners = np.repeat(np.arange(len(rows)), query_counts)
        token_indexes = np.arange(len(owners)) + (computed - query_starts[:-1])[owners]
        image_tokens = [
            span.token_indexes[part] - chunk.start + first
            for chunk, first in zip(chunks, query_starts[len(batch) :], strict=False)
            for span, part in chunk.image_parts()
        ]
        return cls(
            np.concatenate([batch.input_ids, *(c.row.token_ids(c.start, c.stop) for c in chunks)]),
            np.concatenate([batch.position_ids, *(c.row.position_ids(c.start, c.stop) for c in chunks)], axis=1),
            page_table[owners, token_indexes // PAGE_SIZE] * PAGE_SIZE + token_indexes % PAGE_SIZE,
            query_starts,
            computed + query_counts,
            page_table,
            np.concatenate([np.empty(0, np.int32), *image_tokens]),
        )

    @classmethod
    def filler(cls, rows: int, table_width: int, spare_page: int) -> "StepInputs":
        """A decode step whose rows read and write only a page that belongs to nobody."""
        zeros, table = np.zeros((3, rows), np.int32), np.full((rows, table_width), spare_page, np.int32)
        return cls(
            zeros[0].copy(), zeros, table[:, 0] * PAGE_SIZE, np.arange(rows + 1), zeros[0] + 1, table, np.empty(0)
        )

    def over(self, filler: "StepInputs") -> "StepInputs":
        """This decode step, padded to the filler's shapes. The filler is overwritten."""
        for own, padded in zip(self, filler, strict=True):
            padded[tuple(map(slice, own.shape))] = own
        return filler

    @property
    def page_table_start(self) -> int:
        return self._starts()[self._fields.index("page_table")]

    def packed(self) -> np.ndarray:
        starts = self._starts()
        flat = np.empty(starts[-1], np.int32)
        for array, start in zip(self, starts, strict=False):
            flat[start : start + array.size] = array.ravel()
        return flat

    def step_in(self, buffer: Tensor, image_embeddings: Tensor | None = None) -> ForwardBatch:
        """Views into a device buffer that holds, or will hold, `packed()`."""
        input_ids, position_ids, slots, query_starts, key_counts, page_table, image_tokens = (
            buffer[start : start + array.size].view(array.shape)
            for array, start in zip(self, self._starts(), strict=False)
        )
        sequences = AttentionMetadata(
            query_starts, key_counts, page_table, int(np.diff(self.query_starts).max()), causal=True
        )
        return ForwardBatch(input_ids, position_ids, slots, sequences, image_tokens, image_embeddings)

    def _starts(self) -> list[int]:
        return [0, *accumulate(-(-array.size // _ALIGNMENT) * _ALIGNMENT for array in self)]
