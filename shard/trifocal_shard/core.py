"""What the numbered calls do. No decision here depends on a clock, so every rank would make the same ones."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PAGE_SIZE, PagePool
from trifocal_shard.execution.encoder import ImageStore
from trifocal_shard.execution.model_runner import Draws, Runner
from trifocal_shard.rows import Chunk, Row
from trifocal_shard.sampling.beams import report_beams, step_beams
from trifocal_shard.sampling.grammars import Grammars
from trifocal_shard.scheduling.batch import EMPTY_BATCH, VlmBatch
from trifocal_shard.scheduling.prefill_queue import PromptQueue
from trifocal_shard.scheduling.scheduler import Roster


class EngineCore:
    def __init__(
        self,
        runner: Runner,
        pool: PagePool,
        images: ImageStore,
        max_prefill_tokens: int,
        overlap_scheduling: bool = False,
    ) -> None:
        self.runner, self.pool, self.images, self.overlap_scheduling = runner, pool, images, overlap_scheduling
        self.prompts = PromptQueue(pool, images, max_prefill_tokens, runner.flops_per_token, runner.flops_per_key)
        self.roster = Roster(pool, self.prompts)
        self.totals = pb.ShardHealth()
        self.grammars: Grammars | None = None

    def prefill(self, call: pb.PrefillCall) -> Iterator[pb.StepReply]:
        for message in call.requests:
            # Compiled already, unless the request is being replayed on a new shard.
            self.roster.admit(
                message, self.grammars.matcher(message.grammar) if self.grammars and message.grammar else None
            )
        chunks, flops = self.prompts.plan(call, len(self.roster.batch(call.batch_id)))
        reply = pb.StepReply(prompt_flops=flops)
        draws, joining = self._launch(call.batch_id, chunks, reply)
        samples, batch = draws.read(), self.roster.batch(call.batch_id)
        self._report_vision(reply)
        self._advance(batch, reply)
        self.roster.batches[call.batch_id] = batch.advance(self._extend(batch.rows, samples[: len(batch)], reply))
        joined = self._extend(joining, samples[len(batch) :], reply)
        self.roster.batches[call.new_batch_id] = VlmBatch.from_rows([row for _, row in joined])
        self.prompts.retain_images()
        reply.wanted_images.extend(self.prompts.wanted_images())
        yield self.roster.report(reply)

    def decode(self, call: pb.DecodeCall) -> Iterator[pb.StepReply]:
        ahead = None
        for steps_left in reversed(range(call.steps)):
            reply = pb.StepReply()
            draws = ahead or self._launch(call.batch_id, [], reply)[0]
            batch = self.roster.batch(call.batch_id)
            self._advance(batch, reply)
            ahead = self._launch_ahead(batch, draws) if batch and steps_left and self.overlap_scheduling else None
            successors = self._extend(batch.rows, draws.read(), reply)
            self.roster.batches[call.batch_id] = batch.advance(successors)
            ahead = ahead and ahead.keep([index for index, _ in successors])
            yield self.roster.report(reply)
            if not successors:
                break

    def concatenate(self, call: pb.ConcatenateCall) -> Iterator[pb.Done]:
        batches = [self.roster.batches.pop(batch_id, EMPTY_BATCH) for batch_id in call.batch_ids]
        self.roster.batches[call.batch_ids[0]] = VlmBatch.concatenate(batches)
        merged = sum(map(bool, batches)) > 1
        self.totals.merges += merged
        yield pb.Done(merged=merged)

    def filter(self, call: pb.FilterCall) -> Iterator[pb.Done]:
        named = {(rows.request_id, rows.choice if rows.HasField("choice") else None) for rows in call.rows}
        self.roster.drop(lambda row: (row.request.id, None) in named or (row.request.id, row.choice) in named)
        self.prompts.retain_images()
        yield pb.Done()

    def hand_back_all(self, error: str, involved: Iterable[int] = ()) -> pb.StepReply:
        """Start afresh after an error inside a step, which leaves its rows in no known state."""
        self.runner.no_draws().read()  # raises if the error has left the GPU unusable
        reply = pb.StepReply(error=error, suspects=sorted({*self.roster.requests, *involved}))
        self.roster.drop(lambda row: True)
        self.prompts.retain_images()
        return self.roster.report(reply)

    def health(self) -> pb.ShardHealth:
        """May be called from any thread."""
        health = pb.ShardHealth(
            free_pages=self.pool.free, images_encoded=self.images.encoded, preemptions=self.roster.preemptions
        )
        health.MergeFrom(self.totals)
        return health

    def _launch(self, batch_id: int, chunks: list[Chunk], reply: pb.StepReply) -> tuple[Draws, list[Row]]:
        """Start one forward pass. It draws a token for each row of the batch, and then for each row returned."""
        needs = [(row, row.computed + 1) for row in self.roster.batch(batch_id).rows]
        copies = self.roster.reserve(needs + [(chunk.row, chunk.stop) for chunk in chunks], reply)
        batch = self.roster.batch(batch_id)
        chunks = [chunk for chunk in chunks if chunk.row.request.id in self.roster.requests]
        if not batch and not chunks:
            return self.runner.no_draws(), []
        hidden = self.runner.forward(batch, chunks, copies, self.images)
        joining: list[Row] = []
        last_tokens, end = list(range(len(batch))), len(batch)
        for chunk in chunks:
            end += chunk.stop - chunk.start
            ready = self._finish_chunk(chunk, reply)
            joining += ready
            last_tokens += [end - 1] * len(ready)
        return self.runner.sample(hidden, last_tokens, batch.rows + joining), joining

    def _launch_ahead(self, batch: VlmBatch, unread: Draws) -> Draws | None:
        """Start the next decode step on tokens that are still on the device, so that a GPU never waits for the host.

        A row that turns out to have ended has had one step too many. Beams and grammars cannot look ahead,
        because the host decides how they go on; and nobody is preempted for it.
        """
        pages = sum(row.computed == len(row.pages) * PAGE_SIZE for row in batch.rows)
        is_last = all(len(row.generated) + 1 >= row.request.max_new_tokens for row in batch.rows)
        if is_last or pages > self.pool.free or any(row.request.beam_width or row.matcher for row in batch.rows):
            return None
        for row in batch.rows:
            self.pool.reserve(row, row.computed + 1, [])  # having just written to its last page, a row owns it
        later = VlmBatch(batch.rows, batch.input_ids, batch.position_ids + 1)
        hidden = self.runner.forward(later, [], [], self.images, unread)
        return self.runner.sample(hidden, list(range(len(batch))), batch.rows, unread)

    def _advance(self, batch: VlmBatch, reply: pb.StepReply) -> None:
        self.totals.progress += 1
        reply.decoded_rows = len(batch)
        for row in batch.rows:
            self.pool.advance(row, row.computed + 1)

    def _report_vision(self, reply: pb.StepReply) -> None:
        for done in reply.prompts_done:
            if intervals := self.roster.requests[done.request_id].encodings.values():
                done.images_encoded = len(intervals)
                done.vision_ended_ago = min(ended() for _, ended in intervals)
                done.vision_began_ago = max(began() for began, _ in intervals)

    def _finish_chunk(self, chunk: Chunk, reply: pb.StepReply) -> list[Row]:
        """Returns the rows that can now be given a token."""
        row, request = chunk.row, chunk.row.request
        self.pool.advance(row, chunk.stop)
        self.totals.prompt_tokens_computed += chunk.stop - chunk.start
        if row.computed < len(row):
            return []
        self.prompts.rows.remove(row)
        if request.prompt_done:
            return [row]
        request.prompt_done = True
        done = reply.prompts_done.add(request_id=request.id, cached_tokens=request.cached_tokens)
        done.logprobs.extend(request.prompt_logprobs or [])
        request.prompt_logprobs = None
        if request.beam_width:
            return [row]
        rows = [row, *(self.pool.fork(row) for _ in range(len(request.choices) - 1))]
        for member, (choice, generated) in zip(rows, request.choices.items(), strict=True):
            member.choice = choice
            for token_id in generated:
                member.append(token_id)
        # The rows of a resumed request first catch up on what they had generated.
        self.prompts.rows += [member for member in rows if member.generated]
        return [member for member in rows if not member.generated]

    def _extend(self, rows: list[Row], samples: list[pb.Token], reply: pb.StepReply) -> list[tuple[int, Row]]:
        """Give rows their tokens. Returns those that go on, each with the index of the row that it was."""
        successors: list[tuple[int, Row]] = []
        for request, group in groupby(range(len(rows)), key=lambda index: rows[index].request):
            indexes = list(group)
            if broken := next((m for i in indexes if (m := rows[i].matcher) and m.is_error()), None):
                reply.failures.add(request_id=request.id, message=f"the grammar gave up: {broken.get_error()[:200]}")
                for index in indexes:
                    self.pool.release(rows[index])
            elif request.beam_width:
                beams = step_beams([rows[i] for i in indexes], [samples[i] for i in indexes], self.pool)
                successors += [(indexes[parent], row) for parent, row in beams]
                if not beams:
                    report_beams(request, reply)
            else:
                successors += [(i, rows[i]) for i in indexes if self._append(rows[i], samples[i], reply)]
            if not request.rows:
                del self.roster.requests[request.id]
        return successors

    def _append(self, row: Row, token: pb.Token, reply: pb.StepReply) -> bool:
        if math.isnan(token.logprob):
            reply.failures.add(request_id=row.request.id, message="the logits are not finite; try another --dtype")
        else:
            row.append(token.id)
            token.request_id, token.choice = row.request.id, row.choice
            token.finish = row.request.finish_after(token.id, len(row.generated))
            reply.tokens.append(token)
            if not token.finish:
                return True
        self.pool.release(row)
        return False
