"""Lays a step's integers out on the host, so that they reach the device in one copy."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from trifocal_kernels.operands import NO_ADAPTER, AttentionMetadata
from trifocal_models.layers.decoder import ForwardBatch
from trifocal_shard.cache.page_pool import PAGE_SIZE, pages_for
from trifocal_shard.execution.packing import layout_of, pack
from trifocal_shard.execution.state_inputs import StateInputs
from trifocal_shard.scheduling.plan import StepPlan
from trifocal_shard.state.slots import SlotTable

_NO_TOKENS = np.empty(0, np.int32)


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
        batch = plan.batch
        prefill_slots = [chunk.row.slot for chunk in plan.prefills]
        row_slots = np.concatenate([batch.slots, prefill_slots]) if prefill_slots else batch.slots
        starts = np.array([row.computed for row in batch.rows] + [chunk.start for chunk in plan.prefills])
        counts = np.ones_like(starts)
        counts[len(batch) :] = [chunk.stop - chunk.start for chunk in plan.prefills]
        for index, draft in plan.drafts.items():
            counts[index] += len(draft)
        stops = starts + counts
        query_starts = np.zeros(len(starts) + 1, np.int32)
        query_starts[1:] = counts.cumsum()
        page_table = slots.page_table[row_slots, : pages_for(int(stops.max()))]

        # For each token: its row in the step, its place in that row's chunk, and its place in that row's pages.
        owners = np.arange(len(starts)).repeat(counts)
        offsets = np.arange(len(owners)) - query_starts[owners]
        page_indexes, places_in_page = np.divmod(starts[owners] + offsets, PAGE_SIZE)
        slot_mapping = page_table[owners, page_indexes] * PAGE_SIZE + places_in_page

        # Running rows go on from the tokens and positions in their batch.
        input_ids = np.empty(len(owners), np.int32)
        position_ids = np.empty((3, len(owners)), np.int32)
        running = slice(0, query_starts[len(batch)])
        input_ids[running] = batch.input_ids.take(owners[running])
        position_ids[:, running] = batch.position_ids.take(owners[running], axis=1) + offsets[running]
        for index, draft in plan.drafts.items():
            input_ids[query_starts[index] + 1 : query_starts[index + 1]] = draft.token_ids

        # Prefilling rows read theirs from the prompt.
        image_tokens = [_NO_TOKENS]
        for index, chunk in enumerate(plan.prefills, len(batch)):
            own = slice(query_starts[index], query_starts[index + 1])
            input_ids[own] = chunk.row.token_ids(chunk.start, chunk.stop)
            position_ids[:, own] = chunk.row.position_ids(chunk.start, chunk.stop)
            for part in chunk.image_parts():
                image_tokens.append(part.span.token_indexes[part.tokens] - chunk.start + own.start)

        row_adapters = slots.adapters[row_slots]
        return cls(
            input_ids=input_ids,
            position_ids=position_ids,
            slot_mapping=slot_mapping,
            query_starts=query_starts,
            key_counts=stops,
            page_table=page_table,
            image_tokens=np.concatenate(image_tokens),
            states=StateInputs.gather(plan, starts, query_starts) if plan.has_states else None,
            adapters=row_adapters[owners] if row_adapters.max() != NO_ADAPTER else None,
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

    def layout(self) -> dict[str, slice]:
        """Return where each array stands in `packed()`."""
        return layout_of(self._arrays())

    def packed(self) -> np.ndarray:
        return pack(self._arrays())

    def forward_batch(self, buffer: Tensor, image_embeddings: Tensor | None = None) -> ForwardBatch:
        """Return views into a device buffer that holds, or will hold, `packed()`."""
        layout = self.layout()
        query_counts = np.diff(self.query_starts)
        is_decode = query_counts == 1
        attention = AttentionMetadata(
            query_starts=buffer[layout["query_starts"]],
            key_counts=buffer[layout["key_counts"]],
            page_table=buffer[layout["page_table"]].view(self.page_table.shape),
            max_queries=int(query_counts.max()),
            causal=True,
            decode_count=len(is_decode) if is_decode.all() else int(is_decode.argmin()),
        )
        return ForwardBatch(
            input_ids=buffer[layout["input_ids"]],
            position_ids=buffer[layout["position_ids"]].view(self.position_ids.shape),
            slot_mapping=buffer[layout["slot_mapping"]],
            attention=attention,
            image_tokens=buffer[layout["image_tokens"]],
            image_embeddings=image_embeddings,
            states=self.states.metadata(buffer, layout) if self.states else None,
            adapters=None if self.adapters is None else buffer[layout["adapters"]],
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = self._asdict()
        del arrays["states"]
        if self.adapters is None:
            del arrays["adapters"]
        if self.states:
            arrays |= self.states.arrays()
        return arrays
