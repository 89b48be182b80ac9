"""Takes requests, and carries the scheduler's calls to the shard and the shard's replies back.

A request goes from `Engine.start_all` through intake (`intake/pipeline.py`), which makes it a `Generation`, to the
`Scheduler`, which decides what calls to make.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from trifocal_router.generation import Generation
from trifocal_router.intake.pipeline import Intake
from trifocal_router.intake.prompt import Prompt, PromptBuilder
from trifocal_router.options import Options
from trifocal_router.request import InputPrompt, Request
from trifocal_router.scheduling.scheduler import Call, Scheduler
from trifocal_router.shard_client import ShardClient
from trifocal_router.telemetry import metrics, outcome

_SHARD_POLL_SECONDS = 0.25  # how often a grammar that waits for new shards looks for them
_SCRAPE_TIMEOUT_SECONDS = 1.0  # how long a scrape of the metrics waits for the shard


class _SentCall(NamedTuple):
    call: Call
    replies: AsyncIterator[pb.StepReply | pb.Done]


class Engine:
    """Owns the intake, the scheduler and the calls in flight. Use it only on its event loop.

    It outlives its shards: between one `run` and the next, requests wait. At most --max-concurrent-requests are in
    intake, waiting or running.
    """

    def __init__(self, checkpoint: Checkpoint, prompts: PromptBuilder, info: pb.ShardInfo, options: Options) -> None:
        self.checkpoint = checkpoint
        self.prompts = prompts
        self.info = info
        self.options = options
        self.model_id = str(options.model_id)
        self.max_concurrent_requests = options.max_concurrent_requests
        self.intake = Intake(prompts, options, checkpoint.eos_token_ids, lambda: self.info, self._compile_grammar)
        self.scheduler = Scheduler(info, options.max_stall_ms / 1000)
        # How many of each have ever come from a shard. The supervisor reads progress from them.
        self.replies = 0
        self.tokens = 0
        self._shard: ShardClient | None = None
        self._sent_calls: asyncio.Queue[_SentCall] = asyncio.Queue()
        self._is_send_scheduled = False
        self._requests_in_intake = 0
        self._grammars_compiling = 0
        self._refusal_reason = ""  # once set, new requests are refused
        self._stop_reason = ""  # once set, those in progress fail too

    # The clients' side.

    def check_room(self, prompts: int = 1) -> None:
        """Raise if the engine cannot take this many more prompts now."""
        if self._refusal_reason:
            raise UnavailableError(self._refusal_reason)
        limit = self.max_concurrent_requests
        if prompts > limit:
            raise InvalidRequestError(
                f"`prompt` has {prompts} prompts, and at most {limit} run at once (--max-concurrent-requests)"
            )
        busy = self._requests_in_intake + len(self.scheduler.waiting) + len(self.scheduler.running)
        if busy + prompts > limit:
            raise OverloadedError(f"{busy} of at most {limit} requests are in progress (--max-concurrent-requests)")

    async def start(self, request: Request) -> Generation:
        """Check and queue a request. Whoever stops reading its generation early must call its `end`."""
        (generation,) = await self.start_all([request])
        return generation

    async def start_all(self, requests: Sequence[Request]) -> list[Generation]:
        """Check and queue the prompts of one body. All start or none does, and they share the limits on media."""
        with self._room_in_intake(len(requests)):
            timelines = [outcome.begin(request, self.model_id) for request in requests]
            try:
                generations = await self.intake.process(requests, timelines)
                if self._stop_reason:
                    raise UnavailableError(self._stop_reason)
            except BaseException as error:
                for timeline in timelines:
                    outcome.abort(timeline, error)
                raise
        for generation in generations:
            request_id = self.scheduler.submit(generation)
            generation.on_end = partial(self._on_generation_end, request_id, generation)
        self._schedule_send()
        return generations

    async def tokenize(self, prompt: InputPrompt) -> Prompt:
        """Return a prompt's tokens without generating. It counts as a request in progress meanwhile."""
        with self._room_in_intake(1):
            return await self.intake.tokenize(prompt)

    async def health(self) -> pb.ShardHealth:
        """Return the shard's state, or raise `UnavailableError` if requests cannot be served now."""
        if self._refusal_reason or not self._shard:
            raise UnavailableError(self._refusal_reason or "the shard is being restarted")
        return await self._shard.health()

    async def update_gauges(self) -> None:
        """Set the metrics that describe the present moment, for a scrape."""
        metrics.QUEUE_SIZE.set(self._requests_in_intake + len(self.scheduler.waiting))
        metrics.BATCH_SIZE.set(len(self.scheduler.running))
        try:
            health = await self._shard.health(_SCRAPE_TIMEOUT_SECONDS) if self._shard else None
        except UnavailableError:
            health = None
        metrics.set_shard_gauges(self.info, health)

    # The supervisor's side.

    async def run(self, shard: ShardClient, info: pb.ShardInfo) -> None:
        """Drive a fresh shard, reading its replies in the order of the calls, until cancelled or a call fails."""
        self._shard = shard
        self.info = info
        self._sent_calls = asyncio.Queue()
        self.scheduler.reset(info)
        try:
            while True:
                self._send_calls()
                call, replies = await self._sent_calls.get()
                async for reply in replies:
                    self._handle_reply(call, reply)
                if isinstance(call, pb.PrefillCall | pb.DecodeCall):
                    self.scheduler.end_call()
        finally:
            self._shard = None

    @property
    def awaits_reply(self) -> bool:
        """Whether the shard has work, so that a long silence means that it hangs."""
        return self.scheduler.awaits_reply or self._grammars_compiling > 0

    def refuse_newcomers(self) -> None:
        """Refuse new requests, and let those in progress finish."""
        self._refusal_reason = self._refusal_reason or "the server is shutting down"

    def stop(self, reason: str) -> None:
        """Fail every request, now and from now on. The first reason given is the one that clients are told."""
        self._stop_reason = self._stop_reason or reason
        self._refusal_reason = self._stop_reason
        for generation in [*self.scheduler.waiting.values(), *self.scheduler.running.values()]:
            generation.end(UnavailableError(self._stop_reason))
        self.intake.stop(self._stop_reason)

    @contextmanager
    def _room_in_intake(self, prompts: int) -> Iterator[None]:
        """Count the prompts as in progress while they are in intake, or raise if there is no room for them."""
        self.check_room(prompts)
        self._requests_in_intake += prompts
        try:
            yield
        finally:
            self._requests_in_intake -= prompts

    def _on_generation_end(self, request_id: int, generation: Generation) -> None:
        self.scheduler.forget(request_id)
        self._schedule_send()
        outcome.end(generation)

    # Calls and replies.

    def _schedule_send(self) -> None:
        """Send the next calls soon, but not at once.

        The scheduler may be in the middle of a reply, and more may happen in this turn of the event loop.
        """
        if not self._is_send_scheduled:
            self._is_send_scheduled = True
            asyncio.get_running_loop().call_soon(self._send_calls)

    def _send_calls(self) -> None:
        """Make the calls that the scheduler wants now, if any. `run` reads their replies."""
        self._is_send_scheduled = False
        if not self._shard:
            return
        for call in self.scheduler.next_calls():
            self._sent_calls.put_nowait(_SentCall(call, self._shard.send(call)))
            if isinstance(call, pb.PrefillCall) and call.requests:
                metrics.NEXT_SIZE.observe(len(call.requests))

    def _handle_reply(self, call: Call, reply: pb.StepReply | pb.Done) -> None:
        self.replies += 1
        if isinstance(reply, pb.StepReply):
            self.tokens += len(reply.tokens)
            started = time.perf_counter()
            self.scheduler.handle_reply(reply)
            method = "prefill" if isinstance(call, pb.PrefillCall) else "decode"
            metrics.count_step(method, reply, time.perf_counter() - started)
            self._send_calls()
        elif isinstance(call, pb.FilterCall):
            metrics.FILTER.observe(reply.seconds)
        elif reply.merged:
            metrics.MERGES.inc()
            metrics.CONCAT.observe(reply.seconds)

    async def _compile_grammar(self, grammar: str) -> None:
        """Have every rank compile a grammar, and refuse one that is not valid.

        If the shards are lost meanwhile, the next ones are asked, but only once: the grammar may have been the cause.
        """
        lost_shard: ShardClient | None = None
        while not self._stop_reason:
            shard = self._shard
            if shard is None or shard is lost_shard:
                await asyncio.sleep(_SHARD_POLL_SECONDS)
                continue
            self._grammars_compiling += 1
            try:
                complaint = await shard.compile(grammar)
            except UnavailableError as loss:
                if lost_shard:
                    raise GenerationError(f"the shard was lost twice while it compiled this grammar: {loss}") from loss
                lost_shard = shard
                continue
            finally:
                self._grammars_compiling -= 1
            self.replies += 1
            if complaint:
                raise InvalidRequestError(f"grammar is not valid: {complaint}")
            return
