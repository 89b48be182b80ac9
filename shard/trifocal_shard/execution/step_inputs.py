"""Gathers a step's integers on the host.

On a CPU this runs with cold caches, where each kind of NumPy call costs more than a Python loop over a batch's rows.
So the starts, counts and stops of the rows are worked out in lists.
"""

import operator
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trifocal_kernels.operands import NO_ADAPTER, AttentionMetadata
from trifocal_models.layers.decoder import ForwardBatch
from trifocal_shard.cache.page_pool import PAGE_SIZE, pages_for
from trifocal_shard.execution.state_inputs import StateInputs
from trifocal_shard.scheduling.plan import Chunk, StepPlan
from trifocal_shard.state.slots import SlotTable

_NO_TOKENS = np.empty(0, np.int32)


class _Tokens(NamedTuple):
    """Some consecutive tokens of a step."""

    input_ids: np.ndarray  # [tokens]
    position_ids: np.ndarray  # [3, tokens]
    slot_mapping: np.ndarray  # [tokens]


class StepInputs(NamedTuple):
    """A step's integer inputs, on the host. The tokens of all its rows stand end to end."""

    input_ids: np.ndarray  # [tokens]
    position_ids: np.ndarray  # M-RoPE: [3, tokens]
    slot_mapping: np.ndarray  # [tokens]: where in the KV cache each token's key and value go
    query_starts: np.ndarray  # [rows + 1]
    key_counts: np.ndarray  # [rows]
    page_table: np.ndarray  # [rows, pages]
    image_tokens: np.ndarray  # [image tokens]: the tokens that take an image's embeddings
    states: StateInputs | None = None  # if the model has recurrent layers
    adapters: np.ndarray | None = None  # [tokens], if any token has one

    @classmethod
    def gather(cls, plan: StepPlan, slots: SlotTable) -> "StepInputs":
        running_rows = plan.batch.rows
        starts = [row.computed for row in running_rows] + [chunk.start for chunk in plan.prefills]
        counts = [1] * len(running_rows) + [chunk.stop - chunk.start for chunk in plan.prefills]
        for index, draft in plan.drafts.items():
            counts[index] += len(draft)
        stops = list(map(operator.add, starts, counts))
        query_starts = [0, *accumulate(counts)]

        row_slots = plan.batch.slots
        tokens = _running_tokens(plan, slots, counts[: len(running_rows)])
        image_tokens = _NO_TOKENS
        if plan.prefills:
            row_slots = np.concatenate([row_slots, [chunk.row.slot for chunk in plan.prefills]])
            pieces = [tokens, *(_chunk_tokens(chunk, slots) for chunk in plan.prefills)]
            tokens = _Tokens(*(np.concatenate(arrays, axis=-1) for arrays in zip(*pieces, strict=True)))
            image_tokens = _image_tokens(plan.prefills, query_starts[len(running_rows) : -1])

        row_adapters = slots.adapters.take(row_slots)
        has_adapters = max(row_adapters.tolist()) != NO_ADAPTER
        return cls(
            input_ids=tokens.input_ids,
            position_ids=tokens.position_ids,
            slot_mapping=tokens.slot_mapping,
            query_starts=np.array(query_starts, np.int32),
            key_counts=np.array(stops, np.int32),
            page_table=slots.page_table[row_slots, : pages_for(max(stops))],
            image_tokens=image_tokens,
            states=StateInputs.gather(plan, starts, query_starts) if plan.has_states else None,
            adapters=row_adapters.repeat(counts) if has_adapters else None,
        )

    @classmethod
    def padding(
        cls, tokens: int, table_width: int, spare_page: int, has_states: bool, has_adapters: bool
    ) -> "StepInputs":
        """Return a step of one-token rows that read and write only a page that belongs to nobody."""
        return cls(
            input_ids=np.zeros(tokens, np.int32),
            position_ids=np.zeros((3, tokens), np.int32),
            slot_mapping=np.full(tokens, spare_page * PAGE_SIZE, np.int32),
            query_starts=np.arange(tokens + 1),
            key_counts=np.ones(tokens, np.int32),
            page_table=np.full((tokens, table_width), spare_page, np.int32),
            image_tokens=_NO_TOKENS,
            states=StateInputs.padding(tokens) if has_states else None,
            adapters=np.full(tokens, NO_ADAPTER, np.int32) if has_adapters else None,
        )

    def with_a_row_for_each_token(self) -> "StepInputs":
        """Return the same step in shapes that depend only on its number of tokens.

        The result is the same, because a layer stores all of a step's keys before any token attends to them. A
        recurrence takes a row's tokens in turn, so `states` keeps the rows as they are.
        """
        tokens = len(self.input_ids)
        rows = len(self.key_counts)
        if tokens == rows:
            return self
        owners = np.arange(rows).repeat(np.diff(self.query_starts))
        later_in_row = self.query_starts[owners + 1] - 1 - np.arange(tokens)
        return self._replace(
            query_starts=np.arange(tokens + 1),
            key_counts=self.key_counts[owners] - later_in_row,
            page_table=self.page_table[owners],
        )

    def forward_batch(self, tensors: Mapping[str, Tensor], image_embeddings: Tensor | None = None) -> ForwardBatch:
        """tensors: `arrays()` on the device."""
        query_starts = self.query_starts.tolist()
        query_counts = list(map(operator.sub, query_starts[1:], query_starts))
        max_queries = max(query_counts)
        decode_count = len(query_counts) if max_queries == 1 else [count > 1 for count in query_counts].index(True)
        attention = AttentionMetadata(
            query_starts=tensors["query_starts"],
            key_counts=tensors["key_counts"],
            page_table=tensors["page_table"],
            max_queries=max_queries,
            causal=True,
            decode_count=decode_count,
        )
        return ForwardBatch(
            input_ids=tensors["input_ids"],
            position_ids=tensors["position_ids"],
            slot_mapping=tensors["slot_mapping"],
            attention=attention,
            image_tokens=tensors["image_tokens"],
            image_embeddings=image_embeddings,
            states=self.states.metadata(tensors) if self.states else None,
            adapters=tensors.get("adapters"),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = self._asdict()
        del arrays["states"]
        if self.adapters is None:
            del arrays["adapters"]
        if self.states:
            arrays |= self.states.arrays()
        return arrays


def _running_tokens(plan: StepPlan, slots: SlotTable, counts: list[int]) -> _Tokens:
    """Return each running row's newest token, which its batch has with its position, and then the row's draft."""
    batch = plan.batch
    input_ids = batch.input_ids
    position_ids = batch.position_ids
    places = [(row.slot, row.computed) for row in batch.rows]
    if plan.drafts:
        offsets = [offset for count in counts for offset in range(count)]
        input_ids = input_ids.repeat(counts)
        position_ids = position_ids.repeat(counts, axis=1) + np.array(offsets, np.int32)
        ends = list(accumulate(counts))
        for index, draft in plan.drafts.items():
            input_ids[ends[index] - len(draft) : ends[index]] = draft.token_ids
        owners = zip(places, counts, strict=True)
        places = [(slot, start + offset) for (slot, start), count in owners for offset in range(count)]

    page_of = slots.page_table.item
    slot_mapping = [page_of(slot, index // PAGE_SIZE) * PAGE_SIZE + index % PAGE_SIZE for slot, index in places]
    return _Tokens(input_ids, position_ids, np.array(slot_mapping, np.int32))


def _chunk_tokens(chunk: Chunk, slots: SlotTable) -> _Tokens:
    row, start, stop = chunk
    page_indexes, places_in_page = np.divmod(np.arange(start, stop, dtype=np.int32), PAGE_SIZE)
    slot_mapping = slots.page_table[row.slot, page_indexes] * PAGE_SIZE + places_in_page
    return _Tokens(row.token_ids(start, stop), row.position_ids(start, stop), slot_mapping)


def _image_tokens(chunks: list[Chunk], query_starts: list[int]) -> np.ndarray:
    indexes = [_NO_TOKENS]
    for chunk, query_start in zip(chunks, query_starts, strict=True):
        indexes += [part.span.token_indexes[part.tokens] - chunk.start + query_start for part in chunk.image_parts()]
    return np.concatenate(indexes)
