"""Starts a shard process and the engine that drives it."""

import asyncio
import ctypes
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path

from trifocal.options import CPU_MODEL, GPU_MODEL, Options
from trifocal_proto import generate_pb2 as pb
from trifocal_router.engine import Engine
from trifocal_router.errors import UnavailableError
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.model_files import Checkpoint, find_checkpoint
from trifocal_router.shard_client import ShardClient

logger = logging.getLogger(__name__)

_FIRST_TRY_PIXELS = 1024**2


def resolve(options: Options) -> tuple[Options, Checkpoint]:
    """Settle the device and the model, and download the model if need be."""
    if options.device == "auto":
        options = replace(options, device="cuda" if _has_gpu() else "cpu")
    model_id = options.model_id or (GPU_MODEL if options.device == "cuda" else CPU_MODEL)
    if options.model_id is None and options.device == "cpu":
        options = replace(options, max_pixels=options.max_pixels or _FIRST_TRY_PIXELS)
    return replace(options, model_id=model_id), find_checkpoint(model_id, options.revision)


def _has_gpu() -> bool:
    """Only torch knows whether its build can use the driver, and this process must not import it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    probe = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-P", "-c", probe], stderr=subprocess.DEVNULL).returncode == 0


@asynccontextmanager
async def launch(options: Options, checkpoint: Checkpoint) -> AsyncIterator[tuple[Engine, "asyncio.Future[None]"]]:
    """A running engine, and a future that fails when the engine does. `options` must have been resolved."""
    cache_bytes = options.image_cache_mb << 20
    warmup = pb.WarmupCall(
        max_total_tokens=options.max_total_tokens,
        max_batch_total_tokens=options.max_batch_total_tokens,
        max_batch_prefill_tokens=options.max_batch_prefill_tokens,
        prefix_caching=options.prefix_caching,
        embedding_cache_bytes=cache_bytes,
    )
    with _shard_process(options, checkpoint) as (process, address):
        shard = ShardClient(address)
        tasks: list[asyncio.Task] = [asyncio.create_task(_watch(process)), asyncio.create_task(shard.warm_up(warmup))]
        try:
            on_cpu = options.device == "cpu"
            prompts = await asyncio.to_thread(PromptBuilder, checkpoint, options.max_pixels, on_cpu, cache_bytes)
            info = await next(asyncio.as_completed(tasks))
            limits = options.max_concurrent_requests, options.max_stall_ms / 1000
            engine = Engine(str(options.model_id), checkpoint, prompts, shard, info, *limits)
            _log_settings(engine)
            tasks.append(asyncio.create_task(engine.run()))
            failure = asyncio.gather(tasks[0], tasks[-1])
            failure.add_done_callback(lambda done: done.cancelled() or done.exception())  # a caller need not await it
            yield engine, failure  # type: ignore[misc]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await shard.close()


@contextmanager
def _shard_process(options: Options, checkpoint: Checkpoint) -> Iterator[tuple[subprocess.Popen, str]]:
    """The shard exits when its standard input closes, so it cannot outlive this process."""
    socket = Path(tempfile.mkdtemp(prefix="trifocal-")) / "shard"
    command = [sys.executable, "-P", "-m", "trifocal_shard", str(checkpoint.folder), f"--socket={socket}"]
    command += [f"--device={options.device}", f"--dtype={options.dtype}", f"--log-level={logger.getEffectiveLevel()}"]
    # In a session of its own, so that Ctrl-C reaches only this process, which then ends both in order.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield process, f"unix:{socket}"
    finally:
        process.kill()
        process.communicate()
        shutil.rmtree(socket.parent, ignore_errors=True)


async def _watch(process: subprocess.Popen) -> None:
    while (code := process.poll()) is None:  # noqa: ASYNC110 (a child of Popen has no event to wait for)
        await asyncio.sleep(0.25)
    raise UnavailableError(f"the shard {f'was killed by signal {-code}' if code < 0 else f'exited with status {code}'}")


def _log_settings(engine: Engine) -> None:
    info = engine.info
    logger.info("%s runs on %s in %s, with the kernels: %s", engine.model_id, info.device, info.dtype, info.kernels)
    logger.info("The cache holds %d tokens, and a request up to %d", info.pages * info.page_size, info.max_total_tokens)
    if max_pixels := engine.prompts.processor.max_pixels:
        logger.info("Images are resized to at most %d pixels; --max-pixels changes this", max_pixels)
