"""What the numbered calls do. No decision here depends on a clock, so every rank would make the same ones."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.batch import VlmBatch
from trifocal_shard.beams import report_beams, step_beams
from trifocal_shard.images import ImageStore
from trifocal_shard.pages import OutOfPagesError, PagePool, pages_for
from trifocal_shard.prompts import PromptQueue
from trifocal_shard.rows import Chunk, Request, Row
from trifocal_shard.runner import Runner

_EMPTY = VlmBatch.from_rows()


class Engine:
    def __init__(self, runner: Runner, pool: PagePool, images: ImageStore, max_prefill_tokens: int) -> None:
        self.runner, self.pool, self.images = runner, pool, images
        self.prompts = PromptQueue(pool, images, max_prefill_tokens, runner.flops_per_token, runner.flops_per_key)
        self.requests: dict[int, Request] = {}
        self.batches: dict[int, VlmBatch] = {}
        self.totals = pb.ShardHealth()

    def prefill(self, call: pb.PrefillCall) -> Iterator[pb.StepReply]:
        for message in call.requests:
            request = self.requests[message.id] = Request(message)
            self.prompts.rows += request.rows
        chunks, flops = self.prompts.plan(call, len(self.batches.get(call.batch_id, _EMPTY)))
        reply = pb.StepReply(prompt_flops=flops)
        self.batches[call.new_batch_id] = self._step(call.batch_id, chunks, reply)
        self.prompts.retain_images()
        reply.wanted_images.extend(self.prompts.wanted_images())
        yield self._with_state(reply)

    def decode(self, call: pb.DecodeCall) -> Iterator[pb.StepReply]:
        for _ in range(call.steps):
            reply = pb.StepReply()
            self._step(call.batch_id, [], reply)
            yield self._with_state(reply)
            if not self.batches[call.batch_id]:
                break

    def concatenate(self, call: pb.ConcatenateCall) -> Iterator[pb.Done]:
        batches = [self.batches.pop(batch_id, _EMPTY) for batch_id in call.batch_ids]
        self.batches[call.batch_ids[0]] = VlmBatch.concatenate(batches)
        self.totals.merges += sum(map(bool, batches)) > 1
        yield pb.Done()

    def filter(self, call: pb.FilterCall) -> Iterator[pb.Done]:
        named = {(rows.request_id, rows.choice if rows.HasField("choice") else None) for rows in call.rows}
        self._drop(lambda row: (row.request.id, None) in named or (row.request.id, row.choice) in named)
        self.prompts.retain_images()
        yield pb.Done()

    def fail_all(self, message: str) -> pb.StepReply:
        """Start afresh after an error inside a step, which leaves its rows in no known state."""
        reply = pb.StepReply(failures=[pb.StepReply.Failure(request_id=id_, message=message) for id_ in self.requests])
        self._drop(lambda row: True)
        self.prompts.retain_images()
        return self._with_state(reply)

    def health(self) -> pb.ShardHealth:
        """May be called from any thread."""
        health = pb.ShardHealth(free_pages=self.pool.free, images_encoded=self.images.encoded)
        health.MergeFrom(self.totals)
        return health

    def _step(self, batch_id: int, chunks: list[Chunk], reply: pb.StepReply) -> VlmBatch:
        """One forward pass: the batch gains a token, and the rows whose chunk was their last become a new batch."""
        self.totals.progress += 1
        copies = self._reserve(self.batches.get(batch_id, _EMPTY), chunks, reply)
        batch = self.batches.setdefault(batch_id, _EMPTY)
        chunks = [chunk for chunk in chunks if chunk.row.request.id in self.requests]
        if not batch and not chunks:
            return _EMPTY
        hidden = self.runner.forward(batch, chunks, copies, self.images)
        reply.decoded_rows = len(batch)
        for row in batch.rows:
            self.pool.advance(row, row.computed + 1)

        joining: list[Row] = []
        last_tokens, end = list(range(len(batch))), len(batch)
        for chunk in chunks:
            end += chunk.stop - chunk.start
            ready = self._finish_chunk(chunk, reply)
            joining += ready
            last_tokens += [end - 1] * len(ready)
        samples = self.runner.sample(hidden, last_tokens, batch.rows + joining) if last_tokens else []
        self.batches[batch_id] = batch.advance(self._extend(batch.rows, samples[: len(batch)], reply))
        return VlmBatch.from_rows([row for _, row in self._extend(joining, samples[len(batch) :], reply)])

    def _reserve(self, batch: VlmBatch, chunks: list[Chunk], reply: pb.StepReply) -> list[tuple[int, int]]:
        """Find pages for the step, oldest request first. When there are none, hand back the youngest."""
        needs = [(row, row.computed + 1) for row in batch.rows] + [(chunk.row, chunk.stop) for chunk in chunks]
        copies: dict[int, list[tuple[int, int]]] = {}
        for row, stop in sorted(needs, key=lambda need: need[0].request.id):
            while row.request.id in self.requests:
                try:
                    self.pool.reserve(row, stop, copies.setdefault(row.request.id, []))
                    break
                except OutOfPagesError:
                    copies.pop(self._hand_back_youngest(reply), None)
        return [copy for of_request in copies.values() for copy in of_request]

    def _hand_back_youngest(self, reply: pb.StepReply) -> int:
        youngest = max(self.requests)
        if len(self.requests) == 1:
            reply.failures.add(request_id=youngest, message="the request needs more pages than the cache has")
        else:
            reply.preempted.append(youngest)
            self.totals.preemptions += 1
        self._drop(lambda row: row.request.id == youngest)
        return youngest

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
            member.choice, member.generated = choice, generated
        # The rows of a resumed request first catch up on what they had generated.
        self.prompts.rows += [member for member in rows if member.generated]
        return [member for member in rows if not member.generated]

    def _extend(self, rows: list[Row], samples: list[pb.Token], reply: pb.StepReply) -> list[tuple[int, Row]]:
        """Give rows their tokens. Returns those that go on, each with the index of the row that it was."""
        successors: list[tuple[int, Row]] = []
        for request, group in groupby(range(len(rows)), key=lambda index: rows[index].request):
            indexes = list(group)
            if request.beam_width:
                beams = step_beams([rows[i] for i in indexes], [samples[i] for i in indexes], self.pool)
                successors += [(indexes[parent], row) for parent, row in beams]
                if not beams:
                    report_beams(request, reply)
            else:
                successors += [(i, rows[i]) for i in indexes if self._append(rows[i], samples[i], reply)]
            if not request.rows:
                del self.requests[request.id]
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

    def _drop(self, doomed: Callable[[Row], bool]) -> None:
        self.prompts.rows = [row for row in self.prompts.rows if not doomed(row)]
        for batch_id, batch in self.batches.items():
            self.batches[batch_id] = batch.filter([index for index, row in enumerate(batch.rows) if not doomed(row)])
        for request in list(self.requests.values()):
            for row in list(filter(doomed, request.rows)):
                self.pool.release(row)
            if not request.rows:
                del self.requests[request.id]

    def _with_state(self, reply: pb.StepReply) -> pb.StepReply:
        promised = sum(pages_for(len(row) + 1) - len(row.pages) for row in self.prompts.rows)
        reply.free_pages = self.pool.free - promised - sum(map(len, self.batches.values()))
        reply.waiting_rows = len(self.prompts.rows)
        return reply
