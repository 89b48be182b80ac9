"""The router's end of the gRPC connections, one to each rank."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import grpc

from trifocal_proto import CHANNEL_OPTIONS, KEEPALIVE_OPTIONS, token_metadata
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardStub
from trifocal_router.errors import UnavailableError
from trifocal_router.scheduling.scheduler import Call

logger = logging.getLogger(__name__)

_OPTIONS = [
    *CHANNEL_OPTIONS,
    # A shard takes a few seconds to open its socket, and gRPC's usual back-off would add to them.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_PATIENCE_SECONDS = 10
_FAREWELL_SECONDS = 2


class Connection:
    def __init__(self, address: str, token: str = "", trusted_certificates: bytes | None = None) -> None:
        is_local = address.startswith("unix:")
        self.name = "the shard" if is_local else f"the shard at {address}"
        options = _OPTIONS if is_local else _OPTIONS + KEEPALIVE_OPTIONS
        if trusted_certificates is None:
            self.channel = grpc.aio.insecure_channel(address, options)
        else:
            self.channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trusted_certificates), options)
        self._stub, self._metadata, self._is_local = ShardStub(self.channel), token_metadata(token), is_local

    def send(self, call: Any, **options: Any) -> Any:
        return getattr(self._stub, type(call).__name__.removesuffix("Call"))(call, metadata=self._metadata, **options)

    async def ask(self, call: Any, **options: Any) -> Any:
        with self.errors():
            return await self.send(call, **options)

    async def greet(self) -> pb.ShardInfo:
        """Waits for as long as it takes: the shard's host may still be downloading the model."""
        with self.errors():
            while True:
                try:
                    return await self.send(pb.InfoCall(), wait_for_ready=True, timeout=_PATIENCE_SECONDS)
                except grpc.aio.AioRpcError as error:
                    if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                        raise
                if not self._is_local:
                    logger.info("Waiting for %s; if it is running, check its address and its TLS settings", self.name)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            refused = error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)
            raise UnavailableError(f"{self.name} {'refused' if refused else 'failed'}: {error.details()}") from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError(f"{self.name} is gone") from None  # its channel was closed under this call


class ShardClient:
    """Makes every call to every rank. As all give the same answers, those of rank 0 are used."""

    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections
        self._attachments: list[Any] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type | None, *_: object) -> None:
        """Ranks that were claimed now exit. If we were cancelled, and did not fail, they are told that all is well."""
        if kind is asyncio.CancelledError and self._attachments:
            with suppress(UnavailableError):
                await self._ask_all(pb.DetachCall(), timeout=_FAREWELL_SECONDS)
        for connection in self._connections:
            await connection.channel.close()

    async def attach(self, fingerprint: str, patience: float | None) -> pb.ShardInfo:
        """Check that these are all the ranks of the right model, and only then claim them."""
        try:
            infos = await asyncio.wait_for(asyncio.gather(*(each.greet() for each in self._connections)), patience)
        except TimeoutError:
            raise UnavailableError(f"the shards did not come back in {patience} s (--shard-timeout)") from None
        if (ranks := sorted(info.rank for info in infos)) != list(range(infos[0].ranks)):
            raise UnavailableError(f"the model has {infos[0].ranks} ranks, but the shards given are the ranks {ranks}")
        for connection, info in zip(self._connections, infos, strict=True):
            if info.fingerprint != fingerprint:
                raise UnavailableError(
                    f"{connection.name} has another checkpoint; give both the same --model-id and --revision"
                )
        if len(kinds := {f"--device {info.device} --dtype {info.dtype}" for info in infos}) > 1:
            raise UnavailableError(f"the shards differ: some have {' and some '.join(sorted(kinds))}")
        if len({info.adapter for info in infos}) > 1:
            raise UnavailableError("the shards differ in their adapter; give all the same --lora")
        self._connections = [self._connections[index] for index in sorted(ranks, key=lambda index: infos[index].rank)]
        for connection in self._connections:
            self._attachments.append(connection.send(pb.AttachCall()))
            with connection.errors():
                await self._attachments[-1].read()
        return infos[0]

    async def watch(self) -> None:
        """Raises as soon as any rank is gone, even while no call is being made."""

        async def watch_one(rank: int, connection: Connection, attachment: Any) -> None:
            await attachment.code()
            raise UnavailableError(f"{connection.name} (rank {rank}) is gone")

        pairs = enumerate(zip(self._connections, self._attachments, strict=True))
        await asyncio.gather(*(watch_one(rank, *pair) for rank, pair in pairs))

    async def warm_up(self, call: pb.WarmupCall) -> pb.ShardInfo:
        return await self._ask_all(call)

    async def health(self, patience: float = _PATIENCE_SECONDS) -> pb.ShardHealth:
        return await self._ask_all(pb.HealthCall(), timeout=patience)

    async def compile(self, grammar: str) -> str:
        """Returns what is wrong with it, if anything."""
        return (await self._ask_all(pb.CompileCall(grammar=grammar))).error

    def send(self, call: Call) -> AsyncIterator[pb.StepReply | pb.Done]:
        """Make the call at once. Its replies can be read later."""
        return self._replies([connection.send(call) for connection in self._connections])

    async def _ask_all(self, call: Any, **options: Any) -> Any:
        asked = (connection.ask(call, **options) for connection in self._connections)
        return (await asyncio.gather(*asked))[0]

    async def _replies(self, rpcs: list[Any]) -> AsyncIterator[pb.StepReply | pb.Done]:
        for rank, (connection, rpc) in enumerate(zip(self._connections, rpcs, strict=True)):
            with connection.errors():
                if isinstance(rpc, grpc.aio.UnaryStreamCall):
                    async for reply in rpc:
                        yield reply
                elif (reply := await rpc) is not None and rank == 0:
                    yield reply
