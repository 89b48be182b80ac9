"""Plans each step: which tokens it computes, on which pages, and who is preempted when there are too few."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.kv_cache import PageCopy
from trifocal_shard.cache.page_pool import PAGE_SIZE, OutOfPagesError, pages_for
from trifocal_shard.scheduling.plan import Chunk, StepPlan
from trifocal_shard.scheduling.prefill import PrefillSlice
from trifocal_shard.scheduling.row_turns import rows_in_turn
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row

# Guesses a running row's next tokens. It must read no clock, since every rank has to make the same guess.
Drafter = Callable[[Row], Sequence[int]]


class StepScheduler:
    """Reserves the pages of every step that it plans.

    Requests get pages in the order of their order keys, and are preempted in the reverse order. So the first in
    the order is never preempted, and always ends.
    """

    def __init__(self, running: RunningRequests, drafter: Drafter | None = None) -> None:
        self.preemptions = 0
        self._running = running
        self._kv_cache = running.kv_cache
        self._drafter = drafter
        self._shared_steps = 0

    def rows_to_decode(self, batch_id: int, rows_per_caller: int) -> list[Row]:
        """Return the batch's rows whose turn the next step is, in their order. That is all, if there is no limit."""
        rows = self._running.batch(batch_id).rows
        if not rows_per_caller:
            return rows
        self._shared_steps += 1
        in_turn = rows_in_turn(rows, rows_per_caller, self._shared_steps)
        return [row for row in rows if row in in_turn]

    def plan(self, batch_id: int, rows: list[Row], prefill: PrefillSlice, reply: pb.StepReply) -> StepPlan:
        """Plan a step for rows of a batch and a slice of prompt work. Preemptions are noted in `reply`."""
        decodes = [_next_token_of(row, row.computed) for row in rows]
        page_copies = self._reserve_or_preempt(decodes + prefill.chunks, reply)
        decodes = [chunk for chunk in decodes if not chunk.row.is_released]
        prefills = [chunk for chunk in prefill.chunks if not chunk.row.is_released]
        if self._drafter:
            decodes = [self._with_draft(chunk, self._drafter) for chunk in decodes]
        batch = self._running.batch(batch_id)
        if len(decodes) < len(batch):
            decoded = {chunk.row for chunk in decodes}
            batch = batch.filter([index for index, row in enumerate(batch.rows) if row in decoded])
        return StepPlan(
            batch=batch,
            decodes=decodes,
            prefills=prefills,
            page_copies=page_copies,
            encoder_work=prefill.encoder_work,
            prefill_flops=prefill.decoder_flops,
        )

    def plan_ahead(self, batch_id: int, launched: StepPlan) -> StepPlan | None:
        """Overlap scheduling: plan the decode step after one that is launched but not committed, if that is possible.

        A row that turns out to have met a stop token has then had one step too many. Nobody is preempted for that.
        """
        if launched.prefills:
            return None  # only the commit tells where these rows will stand
        if self._drafter:
            return None  # it guesses from the newest token, which the host does not have yet
        batch = self._running.batch(batch_id)
        sample_by_row = {chunk.row: index for index, chunk in enumerate(launched.decodes)}
        if any(row not in sample_by_row or _is_steered_by_host(row) for row in batch.rows):
            return None

        batch = batch.filter([index for index, row in enumerate(batch.rows) if row.tokens_left > 1])
        decodes = [_next_token_of(row, row.computed + 1) for row in batch.rows]
        new_pages = sum(pages_for(chunk.stop) - chunk.row.page_count for chunk in decodes)
        if not decodes or new_pages > self._kv_cache.pool.free:
            return None
        for chunk in decodes:
            self._kv_cache.reserve(chunk.row, chunk.stop, copies=[])  # the launched step has made its last page its own
        return StepPlan(
            replace(batch, position_ids=batch.position_ids + 1),
            decodes,
            pending_samples=[sample_by_row[row] for row in batch.rows],
        )

    def preempt(self, request_ids: Iterable[int], reply: pb.StepReply) -> None:
        """Drop these requests, unless they have ended. The router queues them again with the tokens that they have."""
        groups = {self._running.groups[each] for each in request_ids if each in self._running.groups}
        if groups:
            reply.preempted.extend(sorted(group.id for group in groups))
            self.preemptions += len(groups)
            self._running.drop(lambda row: row.group in groups)

    def _reserve_or_preempt(self, chunks: list[Chunk], reply: pb.StepReply) -> list[PageCopy]:
        """Reserve pages for the chunks, preempting when they run out. Return the pages to copy before the step."""
        copies: dict[RowGroup, list[PageCopy]] = {}
        for chunk in sorted(chunks, key=lambda chunk: chunk.row.group.order_key):
            row = chunk.row
            while not row.is_released:
                try:
                    self._kv_cache.reserve(row, chunk.stop, copies.setdefault(row.group, []))
                    break
                except OutOfPagesError:
                    preempted = self._preempt_last(reply)
                    copies.pop(preempted, None)
        return [copy for of_group in copies.values() for copy in of_group]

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

    def _with_draft(self, chunk: Chunk, drafter: Drafter) -> Chunk:
        """Add as much of a draft as the row could keep and the free pages hold. Nobody is preempted for it."""
        row = chunk.row
        if _is_steered_by_host(row):
            return chunk
        room = (row.page_count + self._kv_cache.pool.free) * PAGE_SIZE - chunk.stop
        draft = drafter(row)[: min(room, row.tokens_left - 1)]
        stop = chunk.stop + len(draft)
        self._kv_cache.reserve(row, stop, copies=[])
        return chunk._replace(stop=stop, draft=draft)


def _next_token_of(row: Row, start: int) -> Chunk:
    return Chunk(row, start, start + 1, choices=(row.choice,))


def _is_steered_by_host(row: Row) -> bool:
    """Beams and grammars need each token on the host before they know how to sample the next."""
    return bool(row.group.beam_width or row.matcher)
