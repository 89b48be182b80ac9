"""Brings up an engine, on shards of its own or on shards that run elsewhere."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from trifocal.runtime.processes import count_gpus
from trifocal.runtime.supervisor import RemoteShards, Supervisor
from trifocal_router.engine import Engine
from trifocal_router.model_files import Checkpoint, find_adapter, find_checkpoint
from trifocal_router.options import CPU_MODEL, GPU_MODEL, Options
from trifocal_telemetry.tracing import flush_spans, start_tracing

logger = logging.getLogger(__name__)

Launched = tuple[Engine, asyncio.Future[None]]  # the future fails when the engine gives up

_FIRST_TRY_PIXELS = 1024**2


def resolve(options: Options) -> tuple[Options, Checkpoint]:
    """Settle the device, the model and the number of shards, and download the model if need be."""
    gpus = 0 if options.device == "cpu" else count_gpus()
    device = "cuda" if gpus or options.device == "cuda" else "cpu"
    model_id = options.model_id or (GPU_MODEL if device == "cuda" else CPU_MODEL)
    if options.model_id is None and device == "cpu":
        options = replace(options, max_pixels=options.max_pixels or _FIRST_TRY_PIXELS)
    checkpoint = find_checkpoint(model_id, options.revision, options.num_shard or 1)
    checkpoint.adapter = find_adapter(options.lora) if options.lora else None
    shards = options.num_shard or max(count for count in checkpoint.rank_counts if count <= max(gpus, 1))
    return replace(options, model_id=model_id, device=device, num_shard=shards), checkpoint


@asynccontextmanager
async def launch(
    options: Options, checkpoint: Checkpoint, remote: RemoteShards | None = None
) -> AsyncIterator[Launched]:
    """Without `remote`, `options` must have been resolved."""
    start_tracing(options.otlp_endpoint, options.otlp_service_name)
    supervisor = Supervisor(options, checkpoint, remote)
    supervising = asyncio.create_task(supervisor.run())
    try:
        either: list[asyncio.Future] = [supervisor.ready, supervising]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if supervising.done():
            supervising.result()
        _log_settings(engine := supervisor.ready.result())
        yield engine, supervising
    finally:
        supervising.cancel()
        await asyncio.gather(supervising, return_exceptions=True)
        flush_spans()


def _log_settings(engine: Engine) -> None:
    info = engine.info
    devices = info.device if info.ranks == 1 else f"{info.ranks} {info.device} ranks"
    precision = f"{info.dtype} with {engine.options.quantize} weights" if engine.options.quantize else info.dtype
    logger.info("%s runs on %s in %s, with the kernels: %s", engine.model_id, devices, precision, info.kernels)
    logger.info("The cache holds %d tokens, and a request up to %d", info.pages * info.page_size, info.max_total_tokens)
    if max_pixels := engine.prompts.processor.max_pixels:
        logger.info("Images are resized to at most %d pixels; --max-pixels changes this", max_pixels)
