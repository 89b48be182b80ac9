"""Keeps an engine supplied with shards: starts them, watches them, and starts them again."""

import asyncio
import logging
import math
import secrets
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

from PIL import Image

from trifocal.runtime.processes import local_shards, watch
from trifocal_proto import generate_pb2 as pb
from trifocal_router.engine import Engine
from trifocal_router.errors import UnavailableError
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.model_files import Checkpoint
from trifocal_router.options import Options
from trifocal_router.shard_client import Connection, ShardClient
from trifocal_router.telemetry import metrics

logger = logging.getLogger(__name__)

_CRASH_LOOP = 5  # shards in a row that gave no token
_STEADY_SECONDS = 300  # an idle shard that lasts so long is no part of a crash loop


@dataclass(frozen=True)
class RemoteShards:
    addresses: list[str]
    token: str
    trusted_certificates: bytes | None = None  # None for no TLS


class Supervisor:
    def __init__(self, options: Options, checkpoint: Checkpoint, remote: RemoteShards | None) -> None:
        self.ready: asyncio.Future[Engine] = asyncio.Future()
        self._options, self._checkpoint, self._remote = options, checkpoint, remote
        self._engine: Engine | None = None
        self._up_since: float | None = None
        self._start_seconds = 0.0  # that the first start took

    async def run(self) -> None:
        """Until cancelled. Raises if the first start fails, or in a crash loop."""
        reason = "the engine has been shut down"
        try:
            await self._keep_up()
        except Exception as error:
            reason = str(error)
            raise
        finally:
            if self._engine:
                self._engine.stop(reason)

    async def _keep_up(self) -> None:
        fruitless = tokens = 0
        while True:
            loss = await self._use_shards()
            if not (engine := self._engine):
                raise loss
            was_steady = self._up_since is not None and time.monotonic() - self._up_since > _STEADY_SECONDS
            is_explained = engine.scheduler.suspect(list(engine.scheduler.running), str(loss))
            fruitless = 0 if was_steady or engine.tokens > tokens else fruitless + (-1 if is_explained else 1)
            fruitless = max(0, fruitless)
            if fruitless == _CRASH_LOOP:
                raise UnavailableError(f"giving up after {fruitless} shards in a row that gave no token; {loss}")
            logger.error("%s, because %s", "Waiting for new shards" if self._remote else "Restarting", loss)
            metrics.RESTARTS.inc()
            tokens, self._up_since = engine.tokens, None
            await asyncio.sleep(fruitless / 2)

    async def _use_shards(self) -> UnavailableError:
        """One life of the shards. Returns what ended it."""
        try:
            async with AsyncExitStack() as stack:
                if remote := self._remote:
                    processes = {}
                    connections = [Connection(at, remote.token, remote.trusted_certificates) for at in remote.addresses]
                else:
                    processes = await stack.enter_async_context(local_shards(self._options, self._checkpoint))
                    connections = list(map(Connection, processes))
                shard = await stack.enter_async_context(ShardClient(connections))
                async with asyncio.TaskGroup() as watchers:
                    for process in processes.values():
                        watchers.create_task(watch(process))
                    patience = self._options.shard_timeout if remote and self._engine else None
                    began, slow_start = time.monotonic(), watchers.create_task(self._watch_start())
                    on_cpu = (await shard.attach(self._checkpoint.fingerprint, patience)).device == "cpu"
                    watchers.create_task(shard.watch())
                    engine, info = await self._warm_up(shard, on_cpu)
                    slow_start.cancel()
                    self._start_seconds = self._start_seconds or time.monotonic() - began
                    watchers.create_task(self._watch_progress(engine))
                    await engine.run(shard, info)
        except ExceptionGroup as group:
            if isinstance(first := group.exceptions[0], UnavailableError):
                return first
            raise first from None
        raise AssertionError("an engine runs until it fails")

    async def _warm_up(self, shard: ShardClient, on_cpu: bool) -> tuple[Engine, pb.ShardInfo]:
        options = self._options
        if self._engine:
            prompts = self._engine.prompts
        else:
            prompts = await asyncio.to_thread(PromptBuilder, self._checkpoint, options, on_cpu)
        info = await shard.warm_up(await asyncio.to_thread(warmup_call, options, prompts, on_cpu))
        self._up_since = time.monotonic()
        if self._engine:
            logger.info("The shards are back, and %d requests go on", len(self._engine.scheduler.waiting))
        else:
            self._engine = Engine(self._checkpoint, prompts, info, options)
            self.ready.set_result(self._engine)
        return self._engine, info

    async def _watch_start(self) -> None:
        """Loading shows no progress, so a restart is measured against the first start."""
        if self._start_seconds:
            await asyncio.sleep(limit := self._options.shard_timeout + 10 * self._start_seconds)
            raise UnavailableError(f"the shard was not ready after {limit:.0f} s")

    async def _watch_progress(self, engine: Engine) -> None:
        """It counts its own ticks and not the clock's, so that a machine that was suspended does not look hung."""
        ticks, replies = 0, engine.replies
        while ticks < 4 * self._options.shard_timeout:
            await asyncio.sleep(1 / 4)
            ticks = ticks + 1 if engine.awaits_reply and engine.replies == replies else 0
            replies = engine.replies
        raise UnavailableError(f"the shard made no progress for {self._options.shard_timeout} s (--shard-timeout)")


def warmup_call(options: Options, prompts: PromptBuilder, on_cpu: bool) -> pb.WarmupCall:
    vocabulary = None
    if not options.disable_grammar_support:
        eos_token_ids = prompts.processor.checkpoint.eos_token_ids
        vocabulary = pb.Vocabulary(tokenizer_json=prompts.tokenizer.as_json(), eos_token_ids=eos_token_ids)
    return pb.WarmupCall(
        meeting=secrets.token_hex(8),
        vocabulary=vocabulary,
        int8=options.quantize == "int8",
        max_total_tokens=options.max_total_tokens,
        max_batch_total_tokens=options.max_batch_total_tokens,
        max_batch_prefill_tokens=options.max_batch_prefill_tokens,
        prefix_caching=options.prefix_caching,
        embedding_cache_bytes=options.image_cache_mb << 20,
        decode_graphs=not on_cpu and not options.enforce_eager,
        overlap_scheduling=not on_cpu,
        cuda_memory_fraction=options.cuda_memory_fraction,
        largest_image_shape=() if on_cpu else _largest_image_shape(prompts),
    )


def _largest_image_shape(prompts: PromptBuilder) -> tuple[int, ...]:
    """Some families cut the most tiles from a square, and others from a photo's shape."""
    images = (Image.new("RGB", size) for size in [(4096, 4096), (4096, 3072)])
    return max((prompts.processor.prepare(image).pixels.shape for image in images), key=math.prod)
