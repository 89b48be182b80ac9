"""The gRPC handlers. They hand each call to the model thread, and touch no tensor."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import grpc
import numpy as np

from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardServicer
from trifocal_shard.core import EngineCore
from trifocal_shard.server.model_thread import ModelThread
from trifocal_shard.server.tracing import ShardTracer
from trifocal_shard.startup.config import StartError
from trifocal_shard.state.row import Row
from trifocal_telemetry.tracing import flush_spans

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext
Reply = TypeVar("Reply", pb.StepReply, pb.Done)
_WARMUP_NUMBER = -1  # its place in the order of calls
_GRAMMAR_THREADS = 8  # more than the router has compiling at once, so that a quick one never waits for a slow one
_THREAD_STACK_BYTES = 16 << 20  # several times that of the thread on which the router tries a grammar


class ShardService(ShardServicer):
    """Serves one router for the life of the process. `generate.proto` says what each call does."""

    def __init__(
        self,
        info: pb.ShardInfo,
        warm_up: Callable[[pb.WarmupCall], tuple[EngineCore, pb.ShardInfo]],
        exit_process: Callable[[int], None],
    ) -> None:
        self._info = info
        self._warm_up = warm_up
        self._exit_process = exit_process
        self._exit_status = 1
        self._is_attached = False
        self._core: EngineCore  # from the warm-up on
        threading.stack_size(_THREAD_STACK_BYTES)
        self._model_thread = ModelThread(_WARMUP_NUMBER)
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        self._tracer = ShardTracer()

    async def Info(self, call: pb.InfoCall, context: Context) -> pb.ShardInfo:
        return self._info

    async def Attach(self, call: pb.AttachCall, context: Context) -> AsyncIterator[pb.Done]:
        if self._is_attached:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it already serves another router")
        self._is_attached = True
        context.add_done_callback(lambda _: self._exit_process(self._exit_status))  # type: ignore[arg-type]
        yield pb.Done()
        await asyncio.Future()

    async def Detach(self, call: pb.DetachCall, context: Context) -> pb.Done:
        self._exit_status = 0
        await asyncio.to_thread(flush_spans)
        return pb.Done()

    async def Warmup(self, call: pb.WarmupCall, context: Context) -> pb.ShardInfo:
        def job() -> Iterator[tuple[EngineCore, pb.ShardInfo]]:
            yield self._warm_up(call)

        try:
            self._core, self._info = await self._model_thread.call(_WARMUP_NUMBER, job)
        except (CheckpointError, StartError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return self._info

    async def Health(self, call: pb.HealthCall, context: Context) -> pb.ShardHealth:
        if not self._info.pages:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the shard is not warmed up")
        return self._core.health()

    async def Compile(self, call: pb.CompileCall, context: Context) -> pb.Compiled:
        assert self._core.grammars
        loop = asyncio.get_running_loop()
        error = await loop.run_in_executor(self._grammar_threads, self._core.grammars.compile, call)
        return pb.Compiled(error=error)

    async def Upload(self, pieces: AsyncIterator[pb.UploadPiece], context: Context) -> pb.Done:
        if not self._info.pages:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the shard is not warmed up")
        upload_id = 0
        pixels = np.empty(0, np.uint8)
        filled = 0
        async for piece in pieces:
            if not upload_id:
                upload_id = piece.upload_id
                pixels = np.empty(piece.total_bytes, np.uint8)
            data = np.frombuffer(piece.data, np.uint8)
            pixels[filled : filled + len(data)] = data
            filled += len(data)
        if not filled or filled != len(pixels):
            await context.abort(grpc.StatusCode.DATA_LOSS, f"an upload ended after {filled} of {len(pixels)} bytes")
        self._core.uploads[upload_id] = pixels
        return pb.Done()

    async def Prefill(self, call: pb.PrefillCall, context: Context) -> pb.StepReply:
        return await self._model_thread.call(call.number, lambda: self._prefill(call))

    async def Decode(self, call: pb.DecodeCall, context: Context) -> AsyncIterator[pb.StepReply]:
        async for reply in self._model_thread.stream(call.number, lambda: self._decode(call)):
            if self._info.rank == 0:
                yield reply

    async def Concatenate(self, call: pb.ConcatenateCall, context: Context) -> pb.Done:
        return await self._model_thread.call(call.number, lambda: self._concatenate(call))

    async def Filter(self, call: pb.FilterCall, context: Context) -> pb.Done:
        return await self._model_thread.call(call.number, lambda: self._filter(call))

    # On the model thread.

    def _prefill(self, call: pb.PrefillCall) -> Iterator[pb.StepReply]:
        for message in call.requests:
            self._tracer.admit(message)
        request_ids = _request_ids(self._core.running.prefilling) + [message.id for message in call.requests]
        yield from self._run_steps("Prefill", request_ids, self._core.prefill(call))
        self._drop_uploads(pixels.upload_id for pixels in call.pixels)

    def _decode(self, call: pb.DecodeCall) -> Iterator[pb.StepReply]:
        request_ids = _request_ids(self._core.running.batch(call.batch_id).rows)
        return self._run_steps("Decode", request_ids, self._until_next_call(self._core.decode(call)))

    def _until_next_call(self, replies: Iterator[pb.StepReply]) -> Iterator[pb.StepReply]:
        """End a call once the next has arrived, but only on a lone rank: several would stop at different steps."""
        for reply in replies:
            yield reply
            if self._info.ranks == 1 and self._model_thread.is_next_job_waiting:
                return

    def _concatenate(self, call: pb.ConcatenateCall) -> Iterator[pb.Done]:
        (done,) = _timed(self._core.concatenate(call))
        if done.merged:
            merged = self._core.running.batch(call.batch_ids[0])
            self._tracer.note_step("Concatenate", _request_ids(merged.rows), done.seconds)
        yield done

    def _filter(self, call: pb.FilterCall) -> Iterator[pb.Done]:
        self._drop_uploads(call.upload_ids)
        yield from _timed(self._core.filter(call))
        self._tracer.end_all_but(self._core.running.groups)

    def _drop_uploads(self, upload_ids: Iterable[int]) -> None:
        for upload_id in upload_ids:
            self._core.uploads.pop(upload_id, None)

    def _run_steps(self, name: str, request_ids: list[int], replies: Iterator[pb.StepReply]) -> Iterator[pb.StepReply]:
        for reply in _timed(self._aborting_on_error(replies)):
            yield reply
            self._tracer.note_step(name, request_ids, reply.seconds)
            self._tracer.note_reply(reply)
            self._tracer.end_all_but(self._core.running.groups)

    def _aborting_on_error(self, replies: Iterator[pb.StepReply]) -> Iterator[pb.StepReply]:
        try:
            yield from replies
        except Exception as error:
            logger.exception("A step failed")
            if self._info.ranks > 1:
                self._exit_process(1)  # the other ranks are waiting for this one somewhere in the step
            yield self._core.abort_all(f"{type(error).__name__}: {error}")


def _timed(replies: Iterator[Reply]) -> Iterator[Reply]:
    """Write into each reply how long it took, unless it has the device's own time."""
    started = time.perf_counter()
    for reply in replies:
        now = time.perf_counter()
        reply.seconds = reply.seconds or now - started
        started = now
        yield reply


def _request_ids(rows: list[Row]) -> list[int]:
    return [row.group.id for row in rows]
