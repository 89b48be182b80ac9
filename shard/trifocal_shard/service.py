"""The gRPC handlers. They hand each call to the model thread, and touch no tensor."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator

import grpc

from trifocal_models.checkpoint import CheckpointError
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardServicer
from trifocal_shard.engine import Engine
from trifocal_shard.model_thread import ModelThread
from trifocal_shard.warmup import StartError

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext
_WARMUP = -1  # its place in the order of calls


class ShardService(ShardServicer):
    def __init__(
        self,
        info: pb.ShardInfo,
        start: Callable[[pb.WarmupCall], tuple[Engine, pb.ShardInfo]],
        leave: Callable[[int], None],
    ) -> None:
        self._info, self._start, self._leave = info, start, leave
        self._thread = ModelThread(_WARMUP)
        self._engine: Engine
        self._is_attached = False

    async def Info(self, call: pb.InfoCall, context: Context) -> pb.ShardInfo:
        return self._info

    async def Attach(self, call: pb.AttachCall, context: Context) -> AsyncIterator[pb.Done]:
        if self._is_attached:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it already serves another router")
        self._is_attached = True
        context.add_done_callback(lambda _: self._leave(0))  # type: ignore[arg-type]
        yield pb.Done()
        await asyncio.Future()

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

    async def Prefill(self, call: pb.PrefillCall, context: Context) -> pb.StepReply:
        return await self._thread.call(call.number, lambda: self._steps(self._engine.prefill(call)))

    async def Decode(self, call: pb.DecodeCall, context: Context) -> AsyncIterator[pb.StepReply]:
        async for reply in self._thread.stream(call.number, lambda: self._steps(self._engine.decode(call))):
            if self._info.rank == 0:
                yield reply

    async def Concatenate(self, call: pb.ConcatenateCall, context: Context) -> pb.Done:
        return await self._thread.call(call.number, lambda: self._engine.concatenate(call))

    async def Filter(self, call: pb.FilterCall, context: Context) -> pb.Done:
        return await self._thread.call(call.number, lambda: self._engine.filter(call))

    def _steps(self, replies: Iterator[pb.StepReply]) -> Iterator[pb.StepReply]:
        """Time each step for the router, and survive an error in one."""
        started = time.perf_counter()
        try:
            for reply in replies:
                now = time.perf_counter()
                reply.seconds, started = now - started, now
                yield reply
        except Exception as error:
            logger.exception("A step failed")
            if self._info.ranks > 1:
                self._leave(1)  # the other ranks are waiting for this one somewhere in the step
            yield self._engine.fail_all(f"{type(error).__name__}: {error}")
