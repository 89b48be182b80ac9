"""The router's end of the gRPC connection."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from trifocal_proto import CHANNEL_OPTIONS
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardStub
from trifocal_router.errors import UnavailableError
from trifocal_router.scheduler import Call

# A shard takes a few seconds to open its socket, and gRPC's usual back-off would add to them.
_QUICK_RECONNECT = [(f"grpc.{which}_reconnect_backoff_ms", 100) for which in ("initial", "max")]


class ShardClient:
    def __init__(self, address: str) -> None:
        options = [*CHANNEL_OPTIONS, *_QUICK_RECONNECT, ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
        self._channel = grpc.aio.insecure_channel(address, options)
        self._stub = ShardStub(self._channel)

    async def warm_up(self, call: pb.WarmupCall) -> pb.ShardInfo:
        try:
            return await self._stub.Warmup(call, wait_for_ready=True)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(error.details()) from error

    async def health(self) -> pb.ShardHealth:
        try:
            return await self._stub.Health(pb.HealthCall(), timeout=10)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"the shard does not answer: {error.details()}") from error

    def send(self, call: Call) -> AsyncIterator[pb.StepReply]:
        """Make the call at once. Its step replies can be read later."""
        method = getattr(self._stub, type(call).__name__.removesuffix("Call"))
        return self._replies(method(call))

    async def close(self) -> None:
        await self._channel.close()

    async def _replies(self, rpc: Any) -> AsyncIterator[pb.StepReply]:
        try:
            if isinstance(rpc, grpc.aio.UnaryStreamCall):
                async for reply in rpc:
                    yield reply
            elif isinstance(reply := await rpc, pb.StepReply):
                yield reply
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"the shard is gone: {error.details()}") from error
