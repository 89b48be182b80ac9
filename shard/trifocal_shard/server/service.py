"""The gRPC handlers. They hand each call to the model thread, and touch no tensor."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import grpc

from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardServicer
from trifocal_shard.core import EngineCore
from trifocal_shard.rows import Row
from trifocal_shard.server.model_thread import ModelThread
from trifocal_shard.server.tracing import Spans
from trifocal_shard.startup.warmup import StartError
from trifocal_telemetry.tracing import flush_spans

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext
Reply = TypeVar("Reply", pb.StepReply, pb.Done)
_WARMUP = -1  # its place in the order of calls


class ShardService(ShardServicer):
    def __init__(
        self,
        info: pb.ShardInfo,
        start: Callable[[pb.WarmupCall], tuple[EngineCore, pb.ShardInfo]],
        leave: Callable[[int], None],
    ) -> None:
        self._info, self._start, self._leave = info, start, leave
        self._thread = ModelThread(_WARMUP)
        self._engine: EngineCore
        self._spans = Spans()
        self._compiler = ThreadPoolExecutor(2, "grammar")
        self._is_attached, self._exit_status = False, 1

    async def Info(self, call: pb.InfoCall, context: Context) -> pb.ShardInfo:
        return self._info

    async def Attach(self, call: pb.AttachCall, context: Context) -> AsyncIterator[pb.Done]:
        if self._is_attached:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it already serves another router")
        self._is_attached = True
        context.add_done_callback(lambda _: self._leave(self._exit_status))  # type: ignore[arg-type]
        yield pb.Done()
        await asyncio.Future()

    async def Detach(self, call: pb.DetachCall, context: Context) -> pb.Done:
        self._exit_status = 0
        await asyncio.to_thread(flush_spans)
        return pb.Done()

    async def Warmup(self, call: pb.WarmupCall, context: Context) -> pb.ShardInfo:
        try:
            self._engine, self._info = await self._thread.call(_WARMUP, lambda: iter([self._start(call)]))
        except (CheckpointError, StartError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return self._info

    async def Health(self, call: pb.HealthCall, context: Context) -> pb.ShardHealth:
        if not self._info.pages:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the shard is not warmed up")
        return self._engine.health()

    async def Compile(self, call: pb.CompileCall, context: Context) -> pb.Compiled:
        return pb.Compiled(error=await asyncio.get_running_loop().run_in_executor(self._compiler, self._check, call))

    def _check(self, call: pb.CompileCall) -> str:
        assert self._engine.grammars
        return self._engine.grammars.check(call.grammar)

    async def Prefill(self, call: pb.PrefillCall, context: Context) -> pb.StepReply:
        return await self._thread.call(call.number, lambda: self._prefill(call))

    async def Decode(self, call: pb.DecodeCall, context: Context) -> AsyncIterator[pb.StepReply]:
        async for reply in self._thread.stream(call.number, lambda: self._decode(call)):
            if self._info.rank == 0:
                yield reply

    async def Concatenate(self, call: pb.ConcatenateCall, context: Context) -> pb.Done:
        return await self._thread.call(call.number, lambda: self._concatenate(call))

    async def Filter(self, call: pb.FilterCall, context: Context) -> pb.Done:
        return await self._thread.call(call.number, lambda: self._filter(call))

    # On the model thread.

    def _prefill(self, call: pb.PrefillCall) -> Iterator[pb.StepReply]:
        for message in call.requests:
            self._spans.admit(message)
        waiting = _ids(self._engine.prompts.rows) + [message.id for message in call.requests]
        return self._steps("Prefill", waiting, self._engine.prefill(call))

    def _decode(self, call: pb.DecodeCall) -> Iterator[pb.StepReply]:
        return self._steps("Decode", _ids(self._engine.roster.batch(call.batch_id).rows), self._engine.decode(call))

    def _concatenate(self, call: pb.ConcatenateCall) -> Iterator[pb.Done]:
        (done,) = _timed(self._engine.concatenate(call))
        if done.merged:
            self._spans.note_step("Concatenate", _ids(self._engine.roster.batch(call.batch_ids[0]).rows), done.seconds)
        yield done

    def _filter(self, call: pb.FilterCall) -> Iterator[pb.Done]:
        yield from _timed(self._engine.filter(call))
        self._spans.end_departed(self._engine.roster)

    def _steps(self, name: str, request_ids: list[int], replies: Iterator[pb.StepReply]) -> Iterator[pb.StepReply]:
        for reply in _timed(self._surviving(request_ids, replies)):
            yield reply
            self._spans.note_step(name, request_ids, reply.seconds)
            self._spans.note_reply(reply)
            self._spans.end_departed(self._engine.roster)

    def _surviving(self, request_ids: list[int], replies: Iterator[pb.StepReply]) -> Iterator[pb.StepReply]:
        involved = {*request_ids, *self._engine.roster.requests}  # now, as a step that fails may lose track of some
        try:
            yield from replies
        except Exception as error:
            logger.exception("A step failed")
            if self._info.ranks > 1:
                self._leave(1)  # the other ranks are waiting for this one somewhere in the step
            yield self._engine.hand_back_all(f"{type(error).__name__}: {error}", involved)


def _timed(replies: Iterator[Reply]) -> Iterator[Reply]:
    started = time.perf_counter()
    for reply in replies:
        now = time.perf_counter()
        reply.seconds, started = now - started, now
        yield reply


def _ids(rows: list[Row]) -> list[int]:
    return [row.request.id for row in rows]
