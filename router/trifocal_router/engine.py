"""Takes requests in, and carries the scheduler's calls to the shard and its replies back."""

import asyncio
import os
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
from trifocal_router.scheduler import Scheduler
from trifocal_router.shard_client import ShardClient


class Engine:
    def __init__(
        self,
        model_id: str,
        checkpoint: Checkpoint,
        prompts: PromptBuilder,
        shard: ShardClient,
        info: pb.ShardInfo,
        max_concurrent_requests: int,
        max_stall_seconds: float,
    ) -> None:
        self.model_id, self.checkpoint, self.prompts, self.shard, self.info = model_id, checkpoint, prompts, shard, info
        self.max_concurrent_requests = max_concurrent_requests
        self.scheduler = Scheduler(info, max_stall_seconds)
        self._in_intake = 0
        self._stopped_by = ""
        # Apart, so that a line of text never waits behind a burst of photos.
        self.image_workers = max(1, min(8, (os.cpu_count() or 1) // 2))
        self._image_threads = ThreadPoolExecutor(self.image_workers, "image-intake")
        self._text_threads = ThreadPoolExecutor(2, "text-intake")
        self._sent: asyncio.Queue[tuple[AsyncIterator[pb.StepReply], bool]] = asyncio.Queue()
        self._send_is_due = False

    def check_room(self) -> None:
        if self._stopped_by:
            raise UnavailableError(self._stopped_by)
        if self._in_intake + len(self.scheduler.queued) + len(self.scheduler.admitted) >= self.max_concurrent_requests:
            raise OverloadedError(
                f"{self.max_concurrent_requests} requests are already in progress (--max-concurrent-requests)"
            )

    async def start(self, request: Request) -> Generation:
        """Check and queue a request. Whoever stops reading it early must call its `end`."""
        self.check_room()
        self._in_intake += 1
        try:
            threads = self._image_threads if request.prompt.images else self._text_threads
            generation = await asyncio.get_running_loop().run_in_executor(threads, self._take_in, request)
        finally:
            self._in_intake -= 1
        self.check_room()
        generation.on_end = partial(self._forget, self.scheduler.submit(generation))
        self._send_soon()
        return generation

    async def run(self, failure: asyncio.Future[None]) -> None:
        """Read the shard's replies in the order of the calls, until cancelled, or until `failure` or a call fails."""
        failure.add_done_callback(lambda _: self._stop(str(failure.exception())))
        try:
            while True:
                replies, is_turn = await self._sent.get()
                async for reply in replies:
                    self.scheduler.absorb(reply)
                    self._send()
                if is_turn:
                    self.scheduler.end_turn()
                    self._send()
        except asyncio.CancelledError:
            self._stop("the engine has been shut down")
            raise

    def _stop(self, reason: str) -> None:
        self._stopped_by = self._stopped_by or reason
        for generation in [*self.scheduler.queued.values(), *self.scheduler.admitted.values()]:
            generation.end(UnavailableError(self._stopped_by))
        self._image_threads.shutdown(wait=False)
        self._text_threads.shutdown(wait=False)

    def _take_in(self, request: Request) -> Generation:
        check_token_ids(request.params, self.info.vocab_size)
        prompt = self.prompts.build(request.prompt, self.info.max_total_tokens)
        params = fit(prompt, request.params, self.info)
        return Generation(prompt, params, self.prompts.tokenizer, self.checkpoint.eos_token_ids)

    def _forget(self, request_id: int) -> None:
        self.scheduler.forget(request_id)
        self._send_soon()

    def _send_soon(self) -> None:
        """Not at once: the scheduler may be in the middle of a reply, and more may happen in this turn of the loop."""
        if not self._send_is_due:
            self._send_is_due = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._send_is_due = False
        for call in [] if self._stopped_by else self.scheduler.next_calls():
            self._sent.put_nowait((self.shard.send(call), isinstance(call, pb.PrefillCall | pb.DecodeCall)))
