"""Takes requests, and carries the scheduler's calls to the shard and the shard's replies back.

A request goes from `Engine.start_all` through intake (`intake/pipeline.py`), which makes it a `Generation`, to the
`Scheduler`, which decides what calls to make.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.adapters import ServedModels
from trifocal_router.errors import InvalidRequestError, OverloadedError, UnavailableError
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.fairness.workers import Workers
from trifocal_router.generation import Generation
from trifocal_router.intake.pipeline import Intake, TokenizedPrompt
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_router.request import InputPrompt, Request
from trifocal_router.scheduling.pixel_transfers import Upload
from trifocal_router.scheduling.scheduler import Call, Scheduler
from trifocal_router.scheduling.usage import rows_within
from trifocal_router.shard_client import ShardClient
from trifocal_router.structured.grammar import Grammar
from trifocal_router.structured.grammar_cache import GrammarCache
from trifocal_router.structured.trial import GrammarTrials
from trifocal_router.telemetry import metrics, outcome, vllm_metrics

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
        self.models = ServedModels(options)
        self.model_id = self.models.model_id
        self.workers = Workers()
        self.scheduler = Scheduler(
            info, options.max_stall_ms / 1000, options.row_limit(info.device), options.max_num_seqs
        )
        self.grammars = GrammarCache(
            GrammarTrials(prompts.tokenizer.as_json, info.vocab_size, prompts.tokenizer.eos_token_ids),
            options.grammar_timeout,
            drop_from_shard=self.scheduler.drop_grammar,
            on_ready=self._schedule_send,
            on_failure=self._fail_users_of,
        )
        self.intake = Intake(prompts, options, self.workers, self.grammars, lambda: self.info)
        # How many of each there have ever been. The supervisor reads progress from them.
        self.call_count = 0
        self.reply_count = 0
        self._shard: ShardClient | None = None
        self._sent_calls: asyncio.Queue[_SentCall | Exception] = asyncio.Queue()  # or why an upload failed
        self._uploads: set[asyncio.Task[None]] = set()
        self._is_send_scheduled = False
        self._requests_in_intake = 0
        self._requests_by_caller: Counter[int] = Counter()  # in intake, waiting or running
        self._refusal_reason = ""  # once set, new requests are refused
        self._stop_reason = ""  # once set, those in progress fail too

    # The clients' side.

    def check_room(self, caller: int, prompts: int = 1) -> None:
        """Raise if the engine cannot take this many more prompts from a caller now."""
        if self._refusal_reason:
            raise UnavailableError(self._refusal_reason)
        limit = self.options.queue_limit
        if prompts > limit:
            raise InvalidRequestError(
                f"`prompt` has {prompts} prompts, and at most {limit} run at once (--max-concurrent-requests)"
            )
        busy = self._requests_in_intake + len(self.scheduler.waiting) + len(self.scheduler.running)
        if busy + prompts > limit:
            raise OverloadedError(f"{busy} of at most {limit} requests are in progress (--max-concurrent-requests)")
        # As with a budget, the last places are left to callers that have few. A limit that is given is only a count.
        own = self._requests_by_caller[caller] + prompts
        if self.options.max_concurrent_requests is None and own > limit - busy - prompts + 1:
            raise OverloadedError(
                f"{busy} of at most {limit} requests are in progress (--max-concurrent-requests), and this caller has "
                "its share of them"
            )

    async def start(self, request: Request) -> Generation:
        """Check and queue a request. Whoever stops reading its generation early must call its `end`."""
        (generation,) = await self.start_all([request])
        return generation

    async def start_all(self, requests: Sequence[Request]) -> list[Generation]:
        """Check and queue the prompts of one body. All start or none does, and they share a ticket and the limits."""
        adapter = self.models.chosen_by(requests[0])
        with self._room_in_intake(requests[0].ticket.caller, len(requests)):
            timelines = [outcome.begin(request, self.models.name_of(adapter)) for request in requests]
            try:
                generations = await self.intake.process(requests, timelines, adapter)
            except BaseException as error:
                for timeline in timelines:
                    outcome.abort(timeline, error)
                raise
        for generation in generations:
            request_id = self.scheduler.submit(generation)
            self._count_for_caller(generation.ticket.caller, 1)
            generation.on_end = partial(self._on_generation_end, request_id, generation)
            if self._stop_reason:
                generation.end(UnavailableError(self._stop_reason))
            elif generation.grammar and generation.grammar.error:
                generation.end(generation.grammar.error)
        self._schedule_send()
        return generations

    async def tokenize(self, prompt: InputPrompt, ticket: Ticket) -> TokenizedPrompt:
        """Return a prompt's tokens without generating. It counts as a request in progress meanwhile."""
        with self._room_in_intake(ticket.caller, 1):
            return await self.intake.tokenize(prompt, ticket)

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
        scheduler = self.scheduler
        load = vllm_metrics.Load.of(scheduler.running.values(), scheduler.waiting.values(), self._requests_in_intake)
        vllm_metrics.set_state(self.models, self.options, self.info, health, load)

    @property
    def max_rows(self) -> int:
        return rows_within(self.info, self.options.row_limit(self.info.device))

    # The supervisor's side.

    async def run(self, shard: ShardClient, info: pb.ShardInfo) -> None:
        """Drive a fresh shard, reading its replies in the order of the calls, until cancelled or a call fails."""
        self._shard = shard
        self.info = info
        self._sent_calls = asyncio.Queue()
        self.scheduler.reset(info)
        self.grammars.set_shard(shard)
        try:
            while True:
                self._send_calls()
                sent = await self._sent_calls.get()
                if isinstance(sent, Exception):
                    raise sent
                call, replies = sent
                async for reply in replies:
                    self._handle_reply(call, reply)
                if isinstance(call, pb.PrefillCall | pb.DecodeCall):
                    self.scheduler.end_call()
        finally:
            self._shard = None
            for task in self._uploads:
                task.cancel()
            self.grammars.set_shard(None)

    def refuse_newcomers(self) -> None:
        """Refuse new requests, and let those in progress finish."""
        self._refusal_reason = self._refusal_reason or "the server is shutting down"

    def stop(self, reason: str) -> None:
        """Fail every request, now and from now on. The first reason given is the one that clients are told."""
        self._stop_reason = self._stop_reason or reason
        self._refusal_reason = self._stop_reason
        for generation in [*self.scheduler.waiting.values(), *self.scheduler.running.values()]:
            generation.end(UnavailableError(self._stop_reason))
        self.workers.stop(self._stop_reason)
        self.grammars.stop(self._stop_reason)
        self.intake.stop(self._stop_reason)

    @contextmanager
    def _room_in_intake(self, caller: int, prompts: int) -> Iterator[None]:
        """Count the prompts as in progress while they are in intake, or raise if there is no room for them."""
        self.check_room(caller, prompts)
        self._requests_in_intake += prompts
        self._count_for_caller(caller, prompts)
        try:
            yield
        finally:
            self._requests_in_intake -= prompts
            self._count_for_caller(caller, -prompts)

    def _count_for_caller(self, caller: int, requests: int) -> None:
        self._requests_by_caller[caller] += requests
        if not self._requests_by_caller[caller]:
            del self._requests_by_caller[caller]

    def _fail_users_of(self, grammar: Grammar) -> None:
        """End the requests that wait for a grammar which new shards could not compile."""
        for generation in list(self.scheduler.waiting.values()):
            if generation.grammar is grammar:
                generation.end(grammar.error)

    def _on_generation_end(self, request_id: int, generation: Generation) -> None:
        self.scheduler.forget(request_id)
        self._count_for_caller(generation.ticket.caller, -1)
        self._schedule_send()
        adapter = generation.prompt.adapter
        outcome.end(generation, None if adapter is None else self.models.name_of(adapter))

    # Calls and replies.

    def _schedule_send(self) -> None:
        """Send the next calls soon, but not at once.

        The scheduler may be in the middle of a reply, and more may happen in this turn of the event loop.
        """
        if not self._is_send_scheduled:
            self._is_send_scheduled = True
            asyncio.get_running_loop().call_soon(self._send_calls)

    def _send_calls(self) -> None:
        """Make the uploads and calls that the scheduler wants now, if any. `run` reads the calls' replies."""
        self._is_send_scheduled = False
        if not self._shard:
            return
        for upload in self.scheduler.pixels.take_new_uploads():
            self.call_count += 1
            task = asyncio.create_task(self._upload(self._shard, upload))
            self._uploads.add(task)
            task.add_done_callback(self._uploads.discard)
        for call in self.scheduler.next_calls():
            self.call_count += 1
            self._sent_calls.put_nowait(_SentCall(call, self._shard.send(call)))
            if isinstance(call, pb.PrefillCall) and call.requests:
                metrics.NEXT_SIZE.observe(len(call.requests))

    async def _upload(self, shard: ShardClient, upload: Upload) -> None:
        try:
            await shard.upload(upload)
        except Exception as error:
            self._sent_calls.put_nowait(error)
            return
        self.reply_count += 1
        self.scheduler.pixels.end_upload(upload.id)
        self._send_calls()

    def _handle_reply(self, call: Call, reply: pb.StepReply | pb.Done) -> None:
        self.reply_count += 1
        if isinstance(reply, pb.StepReply):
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
