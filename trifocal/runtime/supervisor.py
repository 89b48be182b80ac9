"""Keeps an engine supplied with shards: starts them, watches them, and restarts them after a crash or a hang."""

import asyncio
import logging
import secrets
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

from trifocal.runtime.processes import local_shards, watch_process
from trifocal_proto import generate_pb2 as pb
from trifocal_router.engine import Engine
from trifocal_router.errors import UnavailableError
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.model_files import Checkpoint
from trifocal_router.options import Options
from trifocal_router.shard_client import Connection, ShardClient
from trifocal_router.telemetry import metrics

logger = logging.getLogger(__name__)

_CRASH_LOOP_LIMIT = 5  # shards in a row that were lost before they had any work
_STEADY_SECONDS = 300  # an idle shard that lasts so long is no part of a crash loop
_BACKOFF_SECONDS = 0.5  # before a restart, for each crash of the loop so far
_TICKS_PER_SECOND = 4  # of the watchdog


@dataclass(frozen=True)
class RemoteShards:
    addresses: list[str]
    token: str
    trusted_certificates: bytes | None = None  # None for no TLS


class Supervisor:
    """Owns the shards, and the one `Engine` that outlives them.

    The engine is made when the first shards have warmed up, and is stopped when `run` ends. All ranks are replaced
    together: local ones are started again, and remote ones are waited for.
    """

    def __init__(self, options: Options, checkpoint: Checkpoint, remote: RemoteShards | None) -> None:
        self.ready: asyncio.Future[Engine] = asyncio.Future()
        self._options = options
        self._checkpoint = checkpoint
        self._remote = remote
        self._engine: Engine | None = None
        self._up_since: float | None = None  # when the current shards became ready
        self._first_start_seconds: float | None = None

    async def run(self) -> None:
        """Supervise until cancelled. Raise if the first start fails, or in a crash loop."""
        reason = "the engine has been shut down"
        try:
            await self._restart_loop()
        except Exception as error:
            reason = str(error)
            raise
        finally:
            if self._engine:
                self._engine.stop(reason)

    async def _restart_loop(self) -> None:
        """Only a loss that no request can have caused counts towards a crash loop, so no client can end the server.

        A shard that gets ready has generated tokens in its profile run. What fails after that is the quarantine's.
        """
        crashes = 0  # in a row
        work_at_last_crash = 0
        while True:
            error = await self._run_shards()
            engine = self._engine
            if engine is None:
                raise error

            engine.scheduler.suspect(list(engine.scheduler.running), str(error))
            work = engine.call_count + engine.grammars.shard_calls
            was_steady = self._up_since is not None and time.monotonic() - self._up_since > _STEADY_SECONDS
            crashes = 0 if work > work_at_last_crash or was_steady else crashes + 1
            if crashes == _CRASH_LOOP_LIMIT:
                raise UnavailableError(f"giving up after {crashes} shards in a row that gave no token; {error}")

            logger.error("%s, because %s", "Waiting for new shards" if self._remote else "Restarting", error)
            metrics.RESTARTS.inc()
            work_at_last_crash = work
            self._up_since = None
            await asyncio.sleep(crashes * _BACKOFF_SECONDS)

    async def _run_shards(self) -> UnavailableError:
        """Start or reach one set of shards, and run the engine on them. Return the error with which they were lost."""
        try:
            async with AsyncExitStack() as stack:
                if self._remote:
                    processes = {}
                    connections = [
                        Connection(address, self._remote.token, self._remote.trusted_certificates)
                        for address in self._remote.addresses
                    ]
                else:
                    processes = await stack.enter_async_context(local_shards(self._options, self._checkpoint))
                    connections = [Connection(address) for address in processes]
                shard = await stack.enter_async_context(ShardClient(connections))
                async with asyncio.TaskGroup() as watchers:  # the first of which to raise ends all of this
                    for process in processes.values():
                        watchers.create_task(watch_process(process))
                    engine, info = await self._start(shard, watchers)
                    watchers.create_task(self._watch_progress(engine))
                    watchers.create_task(self._watch_compiles(engine, shard))
                    await engine.run(shard, info)
        except ExceptionGroup as group:
            first = group.exceptions[0]
            if isinstance(first, UnavailableError):
                return first
            raise first from None
        raise AssertionError("an engine runs until it fails")

    async def _start(self, shard: ShardClient, watchers: asyncio.TaskGroup) -> tuple[Engine, pb.ShardInfo]:
        """Attach to the shards and warm them up, within a time limit unless they are the first."""
        began = time.monotonic()
        restart_watcher = watchers.create_task(self._watch_restart())
        # The device of local shards is known, so their call is made ready while they still import.
        prepared = None if self._remote else await self._prepare(on_cpu=self._options.device == "cpu")
        attach_timeout = self._options.shard_timeout if self._remote and self._engine else None
        adapter_names = [module.name for module in self._options.adapters]
        attached = await shard.attach(self._checkpoint.fingerprint, adapter_names, attach_timeout)
        if adapter_names and self._engine and attached.adapter != self._engine.info.adapter:
            # Answers in progress would go on with other weights, under the same name.
            raise UnavailableError("an adapter's files have changed since the start; start again to serve the new ones")
        watchers.create_task(shard.watch())
        prompts, call = prepared or await self._prepare(on_cpu=attached.device == "cpu")
        engine, info = await self._warm_up(shard, prompts, call)
        restart_watcher.cancel()
        if self._first_start_seconds is None:
            self._first_start_seconds = time.monotonic() - began
        return engine, info

    async def _prepare(self, on_cpu: bool) -> tuple[PromptBuilder, pb.WarmupCall]:
        """Load the tokenizer and the processor, unless the engine has them, and make the warm-up call from them."""
        if self._engine:
            prompts = self._engine.prompts
        else:
            prompts = await asyncio.to_thread(PromptBuilder, self._checkpoint, self._options, on_cpu)
        return prompts, await asyncio.to_thread(warmup_call, self._options, prompts, on_cpu)

    async def _warm_up(
        self, shard: ShardClient, prompts: PromptBuilder, call: pb.WarmupCall
    ) -> tuple[Engine, pb.ShardInfo]:
        """Have the shards load the model. After the first that do, make the engine."""
        info = await shard.warm_up(call)
        self._up_since = time.monotonic()
        if self._engine:
            logger.info("The shards are back, and %d requests go on", len(self._engine.scheduler.waiting))
        else:
            self._engine = Engine(self._checkpoint, prompts, info, self._options)
            self.ready.set_result(self._engine)
        return self._engine, info

    async def _watch_restart(self) -> None:
        """Raise if a restart takes far longer than the first start did. Loading shows no progress to watch instead."""
        if self._first_start_seconds is None:
            return
        limit = self._options.shard_timeout + 10 * self._first_start_seconds
        await asyncio.sleep(limit)
        raise UnavailableError(f"the shard was not ready after {limit:.0f} s")

    async def _watch_progress(self, engine: Engine) -> None:
        """The watchdog: raise if the model thread has work and gives no reply for --shard-timeout.

        It counts its own ticks and not the clock's, so that a machine that was suspended does not look hung.
        """
        silent_ticks = 0
        while silent_ticks < _TICKS_PER_SECOND * self._options.shard_timeout:
            replies_before = engine.reply_count
            await asyncio.sleep(1 / _TICKS_PER_SECOND)
            if engine.scheduler.awaits_reply and engine.reply_count == replies_before:
                silent_ticks += 1
            else:
                silent_ticks = 0
        raise UnavailableError(f"the shard made no progress for {self._options.shard_timeout} s (--shard-timeout)")

    async def _watch_compiles(self, engine: Engine, shard: ShardClient) -> None:
        """Raise if the shards have a grammar to compile and do not answer at all. A slow compile is no fault."""
        while True:
            await asyncio.sleep(1)
            if engine.grammars.awaits_shard:
                await shard.health(self._options.shard_timeout)


def warmup_call(options: Options, prompts: PromptBuilder, on_cpu: bool) -> pb.WarmupCall:
    """Return the call that gives the shards their settings, and starts their loading and their profile run."""
    processor = prompts.processor
    takes_video = options.media_counts.video != 0
    vocabulary = None
    if options.speculate or not options.disable_grammar_support:
        eos_token_ids = prompts.tokenizer.eos_token_ids
        vocabulary = pb.Vocabulary(tokenizer_json=prompts.tokenizer.as_json(), eos_token_ids=eos_token_ids)
    return pb.WarmupCall(
        rendezvous_id=secrets.token_hex(8),
        vocabulary=vocabulary,
        grammars=not options.disable_grammar_support,
        quantize=options.quantize or "",
        max_total_tokens=options.max_total_tokens,
        max_batch_total_tokens=options.max_batch_total_tokens,
        max_batch_prefill_tokens=options.max_batch_prefill_tokens,
        prefix_caching=options.prefix_caching,
        encoder_cache_bytes=None if options.image_cache_mb is None else options.image_cache_mb << 20,
        state_cache_bytes=None if options.state_cache_mb is None else options.state_cache_mb << 20,
        max_batch_rows=options.row_limit("cpu" if on_cpu else "cuda"),
        max_draft_tokens=options.speculate,
        decode_graphs=not on_cpu and not options.enforce_eager,
        overlap_scheduling=not on_cpu,
        cuda_memory_fraction=options.cuda_memory_fraction,
        fraction_is_per_instance=options.cuda_memory_scope == "instance",
        largest_image_shape=() if on_cpu else processor.largest_image_shape(),
        largest_video_shape=()
        if on_cpu or not takes_video
        else processor.largest_video_shape(options.video_token_limit("cuda")),
    )
