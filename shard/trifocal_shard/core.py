"""The shard's engine core: the four numbered calls, and the one step loop under them."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.encoder_cache import EncoderCache
from trifocal_shard.execution.encoder_runner import EncoderRunner
from trifocal_shard.execution.model_runner import ModelRunner, StepOutput
from trifocal_shard.sampling.grammars import CompiledGrammars
from trifocal_shard.scheduling.commit import StepCommit
from trifocal_shard.scheduling.encoder_planner import EncoderPlanner
from trifocal_shard.scheduling.plan import StepPlan
from trifocal_shard.scheduling.prefill import PrefillLimits, PrefillPlanner, PrefillSlice
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.scheduling.scheduler import Drafter, StepScheduler
from trifocal_shard.state.batch import EMPTY_BATCH, VlmBatch
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row


class _LaunchedStep(NamedTuple):
    plan: StepPlan
    output: StepOutput


class EngineCore:
    """Owns every request in the shard, and runs their steps on the model thread.

    Each step is planned (`StepScheduler`), launched (`EncoderRunner`, `ModelRunner`) and committed (`StepCommit`).
    Only the commit waits for the device. Under overlap scheduling the next decode step is launched before that, and
    may outlive its call: the next `Prefill` or `Decode` commits it.

    No decision depends on a clock, so every rank makes the same ones.
    """

    def __init__(
        self,
        runner: ModelRunner,
        encoder: DataParallelEncoder,
        pages: int,
        config: pb.WarmupCall,
        grammars: CompiledGrammars | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.running = RunningRequests(pages, config.prefix_caching)
        self.grammars = grammars
        self._encoder_cache = EncoderCache(config.encoder_cache_bytes)
        self.uploads = self._encoder_cache.uploads
        self._prefill_planner = PrefillPlanner(
            self.running,
            EncoderPlanner(self._encoder_cache, encoder.joint_flops, encoder.ranks.count),
            PrefillLimits(
                config.max_batch_prefill_tokens,
                runner.flops_per_token,
                runner.flops_per_key,
                runner.flops_per_scored_token,
            ),
        )
        self._scheduler = StepScheduler(self.running, drafter)
        self._encoder_runner = EncoderRunner(encoder, self._encoder_cache)
        self._runner = runner
        self._overlap_scheduling = config.overlap_scheduling
        self._launched: deque[_LaunchedStep] = deque()  # and not yet committed, oldest first
        self._suspects_on_error: list[int] = []  # the requests that the router believes to be here
        self._totals = pb.ShardHealth()

    # The calls.

    def prefill(self, call: pb.PrefillCall) -> Iterator[pb.StepReply]:
        """Run one step with a slice of prompt work. The rows whose prompts it finishes become a new batch."""
        reply = self._begin_reply()
        self._suspects_on_error += [message.id for message in call.requests]
        if self._launched:
            self._commit(reply)
        self._scheduler.preempt(call.preempt, reply)
        for message in call.requests:
            self._admit(message)

        rows = self._scheduler.rows_to_decode(call.batch_id, call.rows_per_caller)
        prefill = self._prefill_planner.plan(call, len(rows), holds_tokens=bool(reply.tokens))
        plan = self._scheduler.plan(call.batch_id, rows, prefill, reply)
        self._launch(plan, reply)
        joining = self._commit(reply)

        self.running.batches[call.new_batch_id] = VlmBatch.from_rows(joining)
        self._prefill_planner.retain_images()
        reply.wanted_images.extend(self._prefill_planner.wanted_images())
        yield self._end_reply(reply)

    def decode(self, call: pb.DecodeCall) -> Iterator[pb.StepReply]:
        """Run up to `call.steps` decode steps, and yield a reply for each."""
        for _ in range(call.steps):
            reply = self._begin_reply()
            if not self._launched:
                rows = self._scheduler.rows_to_decode(call.batch_id, call.rows_per_caller)
                plan = self._scheduler.plan(call.batch_id, rows, PrefillSlice(), reply)
                self._launch(plan, reply)
            if self._overlap_scheduling and not call.rows_per_caller:
                next_plan = self._scheduler.plan_ahead(call.batch_id, self._launched[-1].plan)
                if next_plan:
                    self._launch(next_plan, reply)
            self._commit(reply)
            yield self._end_reply(reply)
            if not self.running.batch(call.batch_id):
                break

    def concatenate(self, call: pb.ConcatenateCall) -> Iterator[pb.Done]:
        """Merge batches into the first of them."""
        batches = [self.running.batches.pop(batch_id, EMPTY_BATCH) for batch_id in call.batch_ids]
        self.running.batches[call.batch_ids[0]] = VlmBatch.concatenate(batches)
        merged = sum(len(batch) > 0 for batch in batches) > 1
        self._totals.merges += merged
        yield pb.Done(merged=merged)

    def filter(self, call: pb.FilterCall) -> Iterator[pb.Done]:
        """Drop the named requests, choices and grammars, and free what they hold."""
        requests = {rows.request_id for rows in call.rows if not rows.HasField("choice")}
        choices = {(rows.request_id, rows.choice) for rows in call.rows if rows.HasField("choice")}
        self.running.drop(lambda row: row.group.id in requests or (row.group.id, row.choice) in choices)
        self._prefill_planner.retain_images()
        if self.grammars:
            self.grammars.drop(call.grammar_ids)
        yield pb.Done()

    def abort_all(self, error: str) -> pb.StepReply:
        """Drop every request after an error inside a step, which leaves their rows in no known state."""
        self._runner.synchronize()
        self._launched.clear()
        self.running.drop(lambda row: True)
        self._prefill_planner.retain_images()
        return self._end_reply(pb.StepReply(error=error, suspects=self._suspects_on_error))

    def health(self) -> pb.ShardHealth:
        """Return the shard's totals. Any thread may call this."""
        health = pb.ShardHealth(
            free_pages=self.running.kv_cache.pool.free,
            images_encoded=self._encoder_cache.images_encoded,
            preemptions=self._scheduler.preemptions,
        )
        health.MergeFrom(self._totals)
        return health

    # The parts of a step.

    def _admit(self, message: pb.NewRequest) -> None:
        matcher = None
        if message.grammar_id and self.grammars:
            matcher = self.grammars.matcher(message.grammar_id)
        self.running.admit(RowGroup(message), matcher)

    def _launch(self, plan: StepPlan, reply: pb.StepReply) -> None:
        reply.prompt_flops += plan.prefill_flops
        for work in plan.encoder_work:
            reply.prompt_flops += self._encoder_runner.launch(work)
        for chunk in plan.prefills:
            chunk.row.group.encoding_times += self._encoder_cache.take_encoding_times(chunk.row.images_ahead())
        previous = self._launched[-1].output if self._launched else None
        output = self._runner.launch(plan, self.running.slots, self._encoder_cache, previous)
        self._launched.append(_LaunchedStep(plan, output))

    def _commit(self, reply: pb.StepReply) -> list[Row]:
        """Wait for the oldest launched step, and return the rows whose prompts it finished."""
        plan, output = self._launched.popleft()
        tokens = output.read_tokens()
        for group, scores in output.read_prompt_scores():
            group.prompt_scores.append(scores)
        reply.decoded_rows = sum(not row.is_released for row in plan.batch.rows)
        self._totals.steps += 1
        self._totals.prompt_tokens_computed += sum(chunk.stop - chunk.start for chunk in plan.prefills)
        return StepCommit(self.running, reply).run(plan, tokens)

    def _begin_reply(self) -> pb.StepReply:
        self._suspects_on_error = list(self.running.groups)
        return pb.StepReply()

    def _end_reply(self, reply: pb.StepReply) -> pb.StepReply:
        reply.free_pages = self.running.unpromised_pages()
        reply.prefilling_rows = len(self.running.prefilling)
        return reply
