"""Takes requests in, and carries the scheduler's calls to the shard and its replies back."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from trifocal_models.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import OverloadedError, UnavailableError
from trifocal_router.generation import Generation
from trifocal_router.intake.limits import check_token_ids, fit
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.request import Request
from trifocal_router.scheduler import Call, Scheduler
from trifocal_router.shard_client import ShardClient
from trifocal_router.telemetry import metrics, outcome
from trifocal_router.telemetry.timeline import Timeline

_GAUGE_SECONDS = 1.0  # that a scrape waits for the shard


class Engine:
    """It outlives its shards: between one `run` and the next, requests wait."""

    def __init__(
        self,
        model_id: str,
        checkpoint: Checkpoint,
        prompts: PromptBuilder,
        info: pb.ShardInfo,
        max_concurrent_requests: int,
        max_stall_seconds: float,
    ) -> None:
        self.model_id, self.checkpoint, self.prompts, self.info = model_id, checkpoint, prompts, info
        self.max_concurrent_requests = max_concurrent_requests
        self.scheduler = Scheduler(info, max_stall_seconds)
        self.replies = self.tokens = 0  # from the shard, ever
        self._shard: ShardClient | None = None
        self._in_intake = 0
        self._refusal = self._stopped_by = ""
        # Apart, so that a line of text never waits behind a burst of photos, nor a photo behind a video.
        self.image_workers = max(1, min(8, (os.cpu_count() or 1) // 2))
        workers = {"text": 2, "image": self.image_workers, "video": self.image_workers}
        self._threads = {kind: ThreadPoolExecutor(count, f"{kind}-intake") for kind, count in workers.items()}
        self._sent: asyncio.Queue[tuple[Call, AsyncIterator[pb.StepReply | pb.Done]]] = asyncio.Queue()
        self._send_is_due = False

    # The clients' side.

    def check_room(self) -> None:
        if self._refusal:
            raise UnavailableError(self._refusal)
        if self._in_intake + len(self.scheduler.queued) + len(self.scheduler.admitted) >= self.max_concurrent_requests:
            raise OverloadedError(
                f"{self.max_concurrent_requests} requests are already in progress (--max-concurrent-requests)"
            )

    async def start(self, request: Request) -> Generation:
        """Check and queue a request. Whoever stops reading it early must call its `end`."""
        self.check_room()
        timeline = outcome.begin(request, self.model_id)
        self._in_intake += 1
        try:
            threads = self._threads["video" if request.prompt.videos else "image" if request.prompt.images else "text"]
            generation = await asyncio.get_running_loop().run_in_executor(threads, self._take_in, request, timeline)
            if self._stopped_by:
                raise UnavailableError(self._stopped_by)
        except BaseException as error:
            outcome.abort(timeline, error)
            raise
        finally:
            self._in_intake -= 1
        generation.on_end = partial(self._forget, self.scheduler.submit(generation), generation)
        self._send_soon()
        return generation

    async def health(self) -> pb.ShardHealth:
        if self._refusal or not self._shard:
            raise UnavailableError(self._refusal or "the shard is being restarted")
        return await self._shard.health()

    async def update_gauges(self) -> None:
        metrics.QUEUE_SIZE.set(self._in_intake + len(self.scheduler.queued))
        metrics.BATCH_SIZE.set(len(self.scheduler.admitted))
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
        self.scheduler.start_afresh(info)
        try:
            while True:
                self._send()
                call, replies = await self._sent.get()
                async for reply in replies:
                    self._absorb(call, reply)
                if isinstance(call, pb.PrefillCall | pb.DecodeCall):
                    self.scheduler.end_turn()
        finally:
            self._shard = None

    def refuse_newcomers(self) -> None:
        self._refusal = self._refusal or "the server is shutting down"

    def stop(self, reason: str) -> None:
        self._refusal = self._stopped_by = self._stopped_by or reason
        for generation in [*self.scheduler.queued.values(), *self.scheduler.admitted.values()]:
            generation.end(UnavailableError(self._stopped_by))
        for threads in self._threads.values():
            threads.shutdown(wait=False)

    def _take_in(self, request: Request, timeline: Timeline) -> Generation:
        check_token_ids(request.params, self.info.vocab_size)
        prompt = self.prompts.build(request.prompt, self.info.max_total_tokens, timeline)
        params = fit(prompt, request.params, self.info)
        return Generation(prompt, params, self.prompts.tokenizer, self.checkpoint.eos_token_ids, timeline)

    def _absorb(self, call: Call, reply: pb.StepReply | pb.Done) -> None:
        self.replies += 1
        if isinstance(reply, pb.StepReply):
            self.tokens += len(reply.tokens)
            started = time.perf_counter()
            self.scheduler.absorb(reply)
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
