"""Takes requests in, and carries the scheduler's calls to the shard and its replies back."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from trifocal_router.generation import Generation
from trifocal_router.intake.limits import check_counts, fit
from trifocal_router.intake.media.fetch import Fetcher, urls_in
from trifocal_router.intake.prompt import Prompt, PromptBuilder
from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.request import ChatPrompt, RawPrompt, Request
from trifocal_router.scheduling.scheduler import Call, Scheduler
from trifocal_router.shard_client import ShardClient
from trifocal_router.structured.constraint import grammar_of
from trifocal_router.telemetry import metrics, outcome
from trifocal_router.telemetry.timeline import Timeline

T = TypeVar("T")
Source = RawPrompt | ChatPrompt

_MOST_TOKENIZED = 1 << 18
_RETRY_SECONDS = 0.25
_GAUGE_SECONDS = 1.0  # that a scrape waits for the shard


class Engine:
    """It outlives its shards: between one `run` and the next, requests wait."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompts: PromptBuilder,
        info: pb.ShardInfo,
        options: Options,
    ) -> None:
        self.model_id, self.max_concurrent_requests = str(options.model_id), options.max_concurrent_requests
        self.checkpoint, self.prompts, self.info, self.options = checkpoint, prompts, info, options
        self.scheduler = Scheduler(info, options.max_stall_ms / 1000)
        self.replies = self.tokens = 0  # from the shard, ever
        self._shard: ShardClient | None = None
        self._in_intake = self._compiling = 0
        self._refusal = self._stopped_by = ""
        # Apart, so that a line of text never waits behind a burst of photos, nor a photo behind a video.
        self.image_workers = max(1, min(8, (os.cpu_count() or 1) // 2))
        workers = {"text": 2, "image": self.image_workers, "video": self.image_workers}
        self._threads = {kind: ThreadPoolExecutor(count, f"{kind}-intake") for kind, count in workers.items()}
        self._sent: asyncio.Queue[tuple[Call, AsyncIterator[pb.StepReply | pb.Done]]] = asyncio.Queue()
        self._send_is_due = False

    # The clients' side.

    def check_room(self, prompts: int = 1) -> None:
        if self._refusal:
            raise UnavailableError(self._refusal)
        if prompts > (limit := self.max_concurrent_requests):
            raise InvalidRequestError(
                f"`prompt` has {prompts} prompts, and at most {limit} run at once (--max-concurrent-requests)"
            )
        if (busy := self._in_intake + len(self.scheduler.waiting) + len(self.scheduler.running)) + prompts > limit:
            raise OverloadedError(f"{busy} of at most {limit} requests are in progress (--max-concurrent-requests)")

    async def start(self, request: Request) -> Generation:
        """Check and queue a request. Whoever stops reading it early must call its `end`."""
        return (await self.start_all([request]))[0]

    async def start_all(self, requests: Sequence[Request]) -> list[Generation]:
        """The prompts of one body: all start or none does, and they share the limits on media."""
        self.check_room(len(requests))
        timelines = [outcome.begin(request, self.model_id) for request in requests]
        self._in_intake += len(requests)
        try:
            generations = await self._take_in(requests, timelines)
            if self._stopped_by:
                raise UnavailableError(self._stopped_by)
        except BaseException as error:
            for timeline in timelines:
                outcome.abort(timeline, error)
            raise
        finally:
            self._in_intake -= len(requests)
        for generation in generations:
            generation.on_end = partial(self._forget, self.scheduler.submit(generation), generation)
        self._send_soon()
        return generations

    async def tokenize(self, source: Source) -> Prompt:
        """It may be longer than the model can take, since that is what callers want to find out."""
        self.check_room()
        check_counts([Request(source, Params())], self.options, self.info.vocab_size)
        limit = max(_MOST_TOKENIZED, self.info.max_total_tokens)
        self._in_intake += 1
        try:
            (source,) = await self._fetched([source])
            prompt = await self._prompt(source, limit, None)
        finally:
            self._in_intake -= 1
        if len(prompt) > limit:
            raise InvalidRequestError(f"the prompt has {len(prompt)} tokens, and at most {limit} are listed")
        return prompt

    async def health(self) -> pb.ShardHealth:
        if self._refusal or not self._shard:
            raise UnavailableError(self._refusal or "the shard is being restarted")
        return await self._shard.health()

    async def update_gauges(self) -> None:
        metrics.QUEUE_SIZE.set(self._in_intake + len(self.scheduler.waiting))
        metrics.BATCH_SIZE.set(len(self.scheduler.running))
        metrics.PAGES.set(self.info.pages)
        try:
            health = await self._shard.health(_GAUGE_SECONDS) if self._shard else None
        except UnavailableError:
            health = None
        metrics.SHARD_UP.set(health is not None)
        metrics.USED_PAGES.set(used := self.info.pages - health.free_pages if health else 0)
        metrics.BATCH_TOKENS.set(used * self.info.page_size)

    # The launcher's side.

    async def run(self, shard: ShardClient, info: pb.ShardInfo) -> None:
        """Drive a fresh shard, reading its replies in the order of the calls, until cancelled or a call fails."""
        self._shard, self.info, self._sent = shard, info, asyncio.Queue()
        self.scheduler.reset(info)
        try:
            while True:
                self._send()
                call, replies = await self._sent.get()
                async for reply in replies:
                    self._absorb(call, reply)
                if isinstance(call, pb.PrefillCall | pb.DecodeCall):
                    self.scheduler.end_call()
        finally:
            self._shard = None

    @property
    def awaits_reply(self) -> bool:
        return self.scheduler.awaits_reply or bool(self._compiling)

    def refuse_newcomers(self) -> None:
        self._refusal = self._refusal or "the server is shutting down"

    def stop(self, reason: str) -> None:
        self._refusal = self._stopped_by = self._stopped_by or reason
        for generation in [*self.scheduler.waiting.values(), *self.scheduler.running.values()]:
            generation.end(UnavailableError(self._stopped_by))
        for threads in self._threads.values():
            threads.shutdown(wait=False)

    async def _take_in(self, requests: Sequence[Request], timelines: list[Timeline]) -> list[Generation]:
        check_counts(requests, self.options, self.info.vocab_size)
        grammars = [await self._grammar(*pair) for pair in zip(requests, timelines, strict=True)]
        sources, generations = await self._fetched([request.prompt for request in requests], timelines), []
        tokenizer, eos_token_ids = self.prompts.tokenizer, self.checkpoint.eos_token_ids
        for request, source, timeline, grammar in zip(requests, sources, timelines, grammars, strict=True):
            prompt = await self._prompt(source, self.info.max_total_tokens, timeline)
            params = fit(prompt, request.params, self.info, self.options.max_input_tokens)
            generations.append(Generation(prompt, params, tokenizer, eos_token_ids, timeline, grammar))
        return generations

    async def _grammar(self, request: Request, timeline: Timeline) -> str:
        if not (request.params.format or getattr(request.prompt, "tools", None)):
            return ""
        if grammar := await self._on_thread("text", grammar_of, request, self.options, self.prompts.tokenizer):
            with timeline.inside("grammar compiling"):
                await self._compile(grammar)
        return grammar

    async def _fetched(self, sources: list[Source], timelines: Sequence[Timeline] = ()) -> list[Source]:
        if not any(map(urls_in, sources)):
            return sources
        with ExitStack() as stages:
            for timeline in timelines:
                stages.enter_context(timeline.inside("fetch"))
            return await Fetcher(self.options).with_files(sources)

    async def _prompt(self, source: Source, max_tokens: int, timeline: Timeline | None) -> Prompt:
        kind = max((item.kind for item in source.media), default="text")
        abandoned = threading.Event()
        try:
            return await self._on_thread(kind, self.prompts.build, source, max_tokens, timeline, abandoned)
        finally:
            abandoned.set()

    async def _compile(self, grammar: str) -> None:
        """If the shards are lost meanwhile, it asks the next ones, but only once: it may have been the cause."""
        lost: ShardClient | None = None
        while not self._stopped_by:
            if (shard := self._shard) is None or shard is lost:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._compiling += 1
            try:
                error = await shard.compile(grammar)
                self.replies += 1
                if error:
                    raise InvalidRequestError(f"grammar is not valid: {error}")
                return
            except UnavailableError as loss:
                if lost:
                    raise GenerationError(f"the shard was lost twice while it compiled this grammar: {loss}") from loss
                lost = shard
            finally:
                self._compiling -= 1

    async def _on_thread(self, kind: str, work: Callable[..., T], *arguments: Any) -> T:
        if self._stopped_by:
            raise UnavailableError(self._stopped_by)
        return await asyncio.get_running_loop().run_in_executor(self._threads[kind], work, *arguments)

    def _absorb(self, call: Call, reply: pb.StepReply | pb.Done) -> None:
        self.replies += 1
        if isinstance(reply, pb.StepReply):
            self.tokens += len(reply.tokens)
            started = time.perf_counter()
            self.scheduler.handle_reply(reply)
            method = "prefill" if isinstance(call, pb.PrefillCall) else "decode"
            metrics.count_step(method, reply, time.perf_counter() - started)
            self._send()
        elif isinstance(call, pb.FilterCall):
            metrics.FILTER.observe(reply.seconds)
        elif reply.merged:
            metrics.MERGES.inc()
            metrics.CONCAT.observe(reply.seconds)

    def _forget(self, request_id: int, generation: Generation) -> None:
        self.scheduler.forget(request_id)
        self._send_soon()
        outcome.end(generation)

    def _send_soon(self) -> None:
        """Not at once: the scheduler may be in the middle of a reply, and more may happen in this turn of the loop."""
        if not self._send_is_due:
            self._send_is_due = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._send_is_due = False
        if not self._shard:
            return
        for call in self.scheduler.next_calls():
            self._sent.put_nowait((call, self._shard.send(call)))
            if isinstance(call, pb.PrefillCall) and call.requests:
                metrics.NEXT_SIZE.observe(len(call.requests))
