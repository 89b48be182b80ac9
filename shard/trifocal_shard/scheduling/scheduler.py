"""Plans each step: which tokens it computes, on which pages, and who is preempted when there are too few."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.kv_cache import Copies
from trifocal_shard.cache.page_pool import PAGE_SIZE, OutOfPagesError
from trifocal_shard.sampling.metadata import Samples
from trifocal_shard.scheduling.plan import Chunk, StepPlan
from trifocal_shard.scheduling.prefill import PrefillSlice
from trifocal_shard.scheduling.row_turns import rows_in_turn
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.speculation.cost import MAX_STEP_DRAFTS
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.speculation.drafter import Drafter
from trifocal_shard.state.batch import VlmBatch
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row


class StepScheduler:
    """Reserves the pages of every step that it plans.

    Requests get pages in the order of their order keys, and are preempted in the reverse order. So the first in
    the order is never preempted, and always ends.

    Under overlap scheduling a step is planned while the samples of the one before are `pending`. A row that turns out
    to have met a stop token has then had one forward pass too many. Such a step has no drafts.
    """

    def __init__(self, running: RunningRequests, drafter: Drafter | None, overlap_scheduling: bool) -> None:
        self.preemptions = 0
        self._running = running
        self._kv_cache = running.kv_cache
        self._drafter = drafter
        self._overlap_scheduling = overlap_scheduling
        self._shared_steps = 0

    def can_plan_ahead(self, batch_id: int, pending: Samples) -> bool:
        """Return whether the next step should be planned before the last one is committed."""
        rows = self._running.batch(batch_id).rows
        if pending.drafts:
            return False  # where those rows stand is not known yet
        if self._drafter and self._drafter.is_worth_a_wait(rows):
            return False  # it guesses from the newest token
        if rows and all(row.group.beam_width for row in rows):
            return False  # they would all sit the step out
        # Nobody is preempted for pages that the commit may free.
        spare_pages = self._kv_cache.pool.free - self._running.pages_for_prefilling()
        return len(rows) <= spare_pages or len(_lacking_a_page(rows)) <= spare_pages

    def rows_to_decode(self, batch_id: int, rows_per_caller: int, pending: Samples | None) -> VlmBatch:
        """Return the rows of a batch that can go on now, and whose turn it is if there is a limit for each caller."""
        batch = self._running.batch(batch_id)
        if pending and (held_back := self._held_back(pending)):
            batch = batch.filter([index for index, row in enumerate(batch.rows) if row not in held_back])
        if rows_per_caller:
            self._shared_steps += 1
            in_turn = rows_in_turn(batch.rows, rows_per_caller, self._shared_steps)
            batch = batch.filter([index for index, row in enumerate(batch.rows) if row in in_turn])
        return batch

    def plan(
        self, batch_id: int, batch: VlmBatch, prefill: PrefillSlice, pending: Samples | None, reply: pb.StepReply
    ) -> StepPlan:
        """Plan a step for rows of a batch and a slice of prompt work. Preemptions are noted in `reply`."""
        next_tokens = [Chunk(row, row.computed, row.computed + 1) for row in _lacking_a_page(batch.rows)]
        row_count = len(self._running.rows)
        copies = self._reserve_or_preempt(next_tokens + prefill.chunks, reply)
        if len(self._running.rows) < row_count:
            batch = batch.filter([index for index, row in enumerate(batch.rows) if not row.is_released])
        prefills = [chunk for chunk in prefill.chunks if not chunk.row.is_released]
        drafts = {} if pending is not None else self._drafts(batch.rows, prefill)
        # Snapshots get what is left. Nobody is preempted for one.
        for chunk in prefills:
            self._kv_cache.reserve_prompt_snapshots(chunk.row, chunk.stop)
        self._kv_cache.reserve_answer_snapshots(batch.rows, drafts)
        return StepPlan(
            batch_id=batch_id,
            batch=batch,
            drafts=drafts,
            pending_samples=pending.index_by_slot(self._running.slots)[batch.slots] if pending else None,
            prefills=prefills,
            copies=copies,
            encoder_work=prefill.encoder_work,
            prefill_flops=prefill.decoder_flops,
            has_states=self._kv_cache.has_states,
        )

    def preempt(self, request_ids: Iterable[int], reply: pb.StepReply) -> None:
        """Drop these requests, unless they have ended. The router queues them again with the tokens that they have."""
        groups = {self._running.groups[each] for each in request_ids if each in self._running.groups}
        if groups:
            reply.preempted.extend(sorted(group.id for group in groups))
            self.preemptions += len(groups)
            self._running.drop(lambda row: row.group in groups)

    def _held_back(self, pending: Samples) -> set[Row]:
        """Return the rows that cannot go on from a pending token: it is their last, or the host chooses their beams."""
        settings = self._running.slots.settings
        is_last = pending.generated + 1 >= settings["max_new_tokens"][pending.slots]
        is_beam = settings["beam_candidates"][pending.slots] > 0
        return {pending.rows[index] for index in np.flatnonzero(is_last | is_beam).tolist()}

    def _reserve_or_preempt(self, chunks: list[Chunk], reply: pb.StepReply) -> Copies:
        """Reserve pages and states for the chunks, preempting when they run out. Return what to copy beforehand."""
        copies: defaultdict[RowGroup, Copies] = defaultdict(Copies)
        for chunk in sorted(chunks, key=lambda chunk: chunk.row.group.order_key):
            row = chunk.row
            while not row.is_released:
                try:
                    self._kv_cache.reserve(row, chunk.stop, copies[row.group])
                    break
                except OutOfPagesError:
                    preempted = self._preempt_last(reply)
                    copies.pop(preempted, None)
        return Copies.joined(copies.values())

    def _preempt_last(self, reply: pb.StepReply) -> RowGroup:
        """Preempt the request that is last in the order, and return it."""
        groups = self._running.groups
        last = max(groups.values(), key=lambda group: group.order_key)
        if len(groups) == 1:
            reply.failures.add(request_id=last.id, message="the request needs more pages than the cache has")
            self._running.drop(lambda row: True)
        else:
            self.preempt([last.id], reply)
        return last

    def _drafts(self, rows: list[Row], prefill: PrefillSlice) -> dict[int, Draft]:
        """Return as much of the rows' drafts as the free pages hold. Nobody is preempted for one."""
        if not self._drafter or (self._overlap_scheduling and not self._drafter.is_worth_a_wait(rows)):
            return {}
        drafts = self._drafter.drafts(rows, has_prompt_work=bool(prefill.chunks or prefill.encoder_work))
        reserved = {}
        step_room = MAX_STEP_DRAFTS
        for index, draft in sorted(drafts.items()):
            row = rows[index]
            room = min(step_room, (row.page_count + self._kv_cache.pool.free) * PAGE_SIZE - len(row))
            if room > 0:
                reserved[index] = draft.head(room)
                step_room -= len(reserved[index])
                self._kv_cache.reserve(row, len(row) + len(reserved[index]), Copies())
        return reserved


def _lacking_a_page(rows: list[Row]) -> list[Row]:
    """Return the running rows whose next token needs a new page, or may need a copy of a shared one."""
    return [row for row in rows if row.reserved <= row.computed]
