"""Brings up an engine, on shards of its own or on shards that run elsewhere."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from PIL import Image

from trifocal.options import CPU_MODEL, GPU_MODEL, Options
from trifocal.processes import count_gpus, local_shards, watch
from trifocal_proto import generate_pb2 as pb
from trifocal_router.engine import Engine
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.model_files import Checkpoint, find_checkpoint
from trifocal_router.shard_client import Connection, ShardClient

logger = logging.getLogger(__name__)

T = TypeVar("T")
Launched = tuple[Engine, asyncio.Future[None]]  # the future fails when the engine does

_FIRST_TRY_PIXELS = 1024**2


@dataclass(frozen=True)
class RemoteShards:
    addresses: list[str]
    token: str
    trusted_certificates: bytes | None = None  # None for no TLS


def resolve(options: Options) -> tuple[Options, Checkpoint]:
    """Settle the device, the model and the number of shards, and download the model if need be."""
    gpus = 0 if options.device == "cpu" else count_gpus()
    device = "cuda" if gpus or options.device == "cuda" else "cpu"
    model_id = options.model_id or (GPU_MODEL if device == "cuda" else CPU_MODEL)
    if options.model_id is None and device == "cpu":
        options = replace(options, max_pixels=options.max_pixels or _FIRST_TRY_PIXELS)
    checkpoint = find_checkpoint(model_id, options.revision, options.num_shard or 1)
    shards = options.num_shard or max(count for count in checkpoint.rank_counts if count <= max(gpus, 1))
    return replace(options, model_id=model_id, device=device, num_shard=shards), checkpoint


@asynccontextmanager
async def launch(
    options: Options, checkpoint: Checkpoint, remote: RemoteShards | None = None
) -> AsyncIterator[Launched]:
    """Without `remote`, `options` must have been resolved."""
    async with AsyncExitStack() as stack:
        watchers = _Watchers()
        if remote:
            connections = [
                Connection(address, remote.token, remote.trusted_certificates) for address in remote.addresses
            ]
        else:
            processes = stack.enter_context(local_shards(options, checkpoint))
            connections = list(map(Connection, processes))
            for process in processes.values():
                watchers.add(watch(process))
        shard = ShardClient(connections)
        stack.push_async_callback(shard.close)
        stack.push_async_callback(watchers.stop)

        on_cpu = (await watchers.during(shard.attach(checkpoint.fingerprint))).device == "cpu"
        watchers.add(shard.watch())
        prompts = await asyncio.to_thread(
            PromptBuilder, checkpoint, options.max_pixels, on_cpu, options.image_cache_mb << 20
        )
        info = await watchers.during(shard.warm_up(warmup_call(options, prompts, on_cpu)))
        limits = options.max_concurrent_requests, options.max_stall_ms / 1000
        engine = Engine(str(options.model_id), checkpoint, prompts, shard, info, *limits)
        _log_settings(engine)
        watchers.add(engine.run(watchers.failure))
        yield engine, watchers.failure


def warmup_call(options: Options, prompts: PromptBuilder, on_cpu: bool) -> pb.WarmupCall:
    return pb.WarmupCall(
        max_total_tokens=options.max_total_tokens,
        max_batch_total_tokens=options.max_batch_total_tokens,
        max_batch_prefill_tokens=options.max_batch_prefill_tokens,
        prefix_caching=options.prefix_caching,
        embedding_cache_bytes=options.image_cache_mb << 20,
        decode_graphs=not on_cpu and not options.enforce_eager,
        look_ahead=not on_cpu,
        cuda_memory_fraction=options.cuda_memory_fraction,
        largest_image_shape=() if on_cpu else prompts.processor.prepare(Image.new("RGB", (4096, 4096))).pixels.shape,
    )


class _Watchers:
    """Tasks that run until something is wrong. `failure` gets the first error."""

    def __init__(self) -> None:
        self.failure: asyncio.Future[None] = asyncio.Future()
        self._tasks: list[asyncio.Task] = []

    def add(self, watcher: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(watcher))
        self._tasks[-1].add_done_callback(self._note)

    async def during(self, work: Coroutine[Any, Any, T]) -> T:
        self._tasks.append(task := asyncio.create_task(work))
        either: list[asyncio.Future] = [task, self.failure]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            self.failure.result()
        return task.result()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _note(self, task: asyncio.Task) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)
            self.failure.exception()  # nobody has to await it


def _log_settings(engine: Engine) -> None:
    info = engine.info
    devices = info.device if info.ranks == 1 else f"{info.ranks} {info.device} ranks"
    logger.info("%s runs on %s in %s, with the kernels: %s", engine.model_id, devices, info.dtype, info.kernels)
    logger.info("The cache holds %d tokens, and a request up to %d", info.pages * info.page_size, info.max_total_tokens)
    if max_pixels := engine.prompts.processor.max_pixels:
        logger.info("Images are resized to at most %d pixels; --max-pixels changes this", max_pixels)
