"""The shard's engine core: the four numbered calls, and the one step loop under them."""

from collections.abc import Iterator
from typing import NamedTuple

from trifocal_kernels.timestamp import Timestamp
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.encoder_cache import EncoderCache
from trifocal_shard.execution.encoder_runner import EncoderRunner
from trifocal_shard.execution.model_runner import ModelRunner, StepOutput
from trifocal_shard.sampling.grammars import CompiledGrammars
from trifocal_shard.sampling.metadata import Samples
from trifocal_shard.scheduling.advance import Advance, advance
from trifocal_shard.scheduling.commit import StepCommit
from trifocal_shard.scheduling.encoder_planner import EncoderPlanner
from trifocal_shard.scheduling.image_room import LEAST_ROOM_TOKENS, ImageRoom
from trifocal_shard.scheduling.plan import StepPlan
from trifocal_shard.scheduling.prefill import PrefillLimits, PrefillPlanner, PrefillSlice
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.scheduling.scheduler import StepScheduler
from trifocal_shard.speculation.drafter import Drafter
from trifocal_shard.state.batch import EMPTY_BATCH, VlmBatch
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.matcher import Matcher, ThinkingMatcher


class _LaunchedStep(NamedTuple):
    advance: Advance
    output: StepOutput
    prompt_flops: float
    start: Timestamp
    end: Timestamp


class EngineCore:
    """Owns every request in the shard, and runs their steps on the model thread.

    A step is planned (`StepScheduler`), launched (`EncoderRunner`, `ModelRunner`) and committed (`StepCommit`). Only
    the commit waits for the device. Under overlap scheduling it comes between the next step's forward pass and its
    sampling: the device has that pass to work on meanwhile, and the sampler still sees every earlier token. A reply
    then holds the tokens of the step before, and a call's last step is committed by the next `Prefill` or `Decode`.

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
        image_room_tokens: int = LEAST_ROOM_TOKENS,
    ) -> None:
        self.running = RunningRequests(pages, config.prefix_caching, runner.states)
        self.grammars = grammars
        self._encoder_cache = EncoderCache(config.encoder_cache_bytes)
        self.uploads = self._encoder_cache.uploads
        self._prefill_planner = PrefillPlanner(
            self.running,
            EncoderPlanner(self._encoder_cache, encoder.joint_flops, encoder.ranks.count, ImageRoom(image_room_tokens)),
            PrefillLimits(
                config.max_batch_prefill_tokens,
                runner.flops_per_token,
                runner.flops_per_key,
                runner.flops_per_scored_token,
            ),
        )
        self._scheduler = StepScheduler(self.running, drafter, config.overlap_scheduling)
        self._encoder_runner = EncoderRunner(encoder, self._encoder_cache)
        self._runner = runner
        self._overlap_scheduling = config.overlap_scheduling
        self._launched: _LaunchedStep | None = None  # and not yet committed
        self._suspects_on_error: list[int] = []  # the requests that the router believes to be here
        self._totals = pb.ShardHealth()

    # The calls.

    def prefill(self, call: pb.PrefillCall) -> Iterator[pb.StepReply]:
        """Run one step with a slice of prompt work. The rows whose prompts it finishes become a new batch."""
        reply = self._begin_reply()
        self._suspects_on_error += [message.id for message in call.requests]
        is_overlapped = self._overlap_scheduling and not call.synchronous
        for message in call.requests:
            self._admit(message)
        if call.preempt or not (is_overlapped and self._can_plan_ahead(call.batch_id)):
            self._commit(reply)
        self._scheduler.preempt(call.preempt, reply)

        batch = self._scheduler.rows_to_decode(call.batch_id, call.rows_per_caller, self._pending)
        prefill = self._prefill_planner.plan(call, len(batch), holds_tokens=bool(reply.tokens or self._pending))
        plan = self._scheduler.plan(call.batch_id, batch, prefill, self._pending, reply)
        self.running.batches[call.new_batch_id] = self._launch(plan, reply)
        if not is_overlapped:
            self._commit(reply)

        self._prefill_planner.retain_images()
        reply.wanted_images.extend(self._prefill_planner.wanted_images())
        yield self._end_reply(reply)

    def decode(self, call: pb.DecodeCall) -> Iterator[pb.StepReply]:
        """Run up to `call.steps` decode steps, and yield a reply for each."""
        for _ in range(call.steps):
            reply = self._begin_reply()
            if not self._can_plan_ahead(call.batch_id):
                self._commit(reply)
            batch = self._scheduler.rows_to_decode(call.batch_id, call.rows_per_caller, self._pending)
            self._launch(self._scheduler.plan(call.batch_id, batch, PrefillSlice(), self._pending, reply), reply)
            if not self._overlap_scheduling:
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
        self._launched = None
        self.running.drop(lambda row: True)
        self._prefill_planner.retain_images()
        return self._end_reply(pb.StepReply(error=error, suspects=self._suspects_on_error))

    def health(self) -> pb.ShardHealth:
        """Return the shard's totals. Any thread may call this."""
        health = pb.ShardHealth(
            free_pages=self.running.kv_cache.pool.free,
            free_states=self.running.states.free,
            images_encoded=self._encoder_cache.images_encoded,
            preemptions=self._scheduler.preemptions,
        )
        health.MergeFrom(self._totals)
        return health

    # The parts of a step.

    def _admit(self, message: pb.NewRequest) -> None:
        matcher: Matcher | None = None
        if message.grammar_id and self.grammars:
            matcher = self.grammars.matcher(message.grammar_id)
        if message.HasField("thinking"):
            matcher = ThinkingMatcher.begin(message, matcher, self._runner.decoder.config.vocab_size)
        self.running.admit(RowGroup(message), matcher)

    @property
    def _pending(self) -> Samples | None:
        """The samples that the device has been told to choose, and the host has not read."""
        return self._launched.advance.samples if self._launched else None

    def _can_plan_ahead(self, batch_id: int) -> bool:
        return self._pending is not None and self._scheduler.can_plan_ahead(batch_id, self._pending)

    def _launch(self, plan: StepPlan, reply: pb.StepReply) -> VlmBatch:
        """Launch a step, and in its middle commit the one before. Return the rows whose prompts it finishes."""
        if not plan.has_tokens and not plan.encoder_work:
            self._commit(reply)
            return EMPTY_BATCH
        self._totals.steps += 1
        self._totals.overlapped_steps += self._launched is not None
        self._totals.prompt_tokens_computed += sum(chunk.stop - chunk.start for chunk in plan.prefills)

        start = Timestamp(self._runner.device)
        prompt_flops = plan.prefill_flops + sum(self._encoder_runner.launch(work) for work in plan.encoder_work)
        for chunk in plan.prefills:
            spans = [part.span for part in chunk.image_parts()]
            chunk.row.group.encoding_times += self._encoder_cache.take_encoding_times(spans)
        previous = self._launched.output if self._launched else None
        forward = self._runner.forward(plan, self.running.slots, self._encoder_cache, previous)

        self._commit(reply)
        advanced = advance(self.running, plan)
        output = self._runner.sample(forward, advanced.samples, self.running.slots)
        self._launched = _LaunchedStep(advanced, output, prompt_flops, start, end=Timestamp(self._runner.device))
        return advanced.joining

    def _commit(self, reply: pb.StepReply) -> None:
        """Wait for the launched step, if there is one, and write its tokens and its cost into the reply."""
        step = self._launched
        if step is None:
            return
        self._launched = None
        tokens = step.output.read_tokens()
        for group, scores in step.output.read_prompt_scores():
            group.prompt_scores.append(scores)
        reply.decoded_rows += step.advance.decoded_rows
        reply.drafted_tokens += len(step.advance.samples.drafts)
        reply.prompt_flops += step.prompt_flops
        if self._overlap_scheduling:  # the call's own time is then that of waiting for one step and launching another
            reply.seconds += step.end.seconds_since(step.start)
        kept_drafts = StepCommit(self.running, tokens, reply).run(step.advance)
        self._runner.keep_drafts(kept_drafts)  # no step is planned ahead of one with drafts

    def _begin_reply(self) -> pb.StepReply:
        self._suspects_on_error = list(self.running.groups)
        return pb.StepReply()

    def _end_reply(self, reply: pb.StepReply) -> pb.StepReply:
        reply.free_pages = self.running.unpromised_pages()
        reply.prefilling_rows = len(self.running.prefilling)
        reply.is_step_launched = self._launched is not None
        return reply
