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

_CLIENT_OPTIONS = [
    *CHANNEL_OPTIONS,
    # A shard takes a few seconds to open its socket, and gRPC's usual back-off would add to them.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_TIMEOUT_SECONDS = 10  # of `Info` and `Health`
_DETACH_TIMEOUT_SECONDS = 2
_REFUSAL_CODES = grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED


class Connection:
    """The gRPC channel to one rank, on a Unix socket or TCP. It uses TLS if it is given certificates to trust."""

    def __init__(self, address: str, token: str = "", trusted_certificates: bytes | None = None) -> None:
        self._is_local = address.startswith("unix:")
        self.name = "the shard" if self._is_local else f"the shard at {address}"
        options = _CLIENT_OPTIONS if self._is_local else _CLIENT_OPTIONS + KEEPALIVE_OPTIONS
        if trusted_certificates is None:
            self.channel = grpc.aio.insecure_channel(address, options)
        else:
            self.channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trusted_certificates), options)
        self._stub = ShardStub(self.channel)
        self._metadata = token_metadata(token)

    def send(self, call: Any, **options: Any) -> Any:
        """Start the RPC that a message is named for, such as `Prefill` for a `PrefillCall`, and return it."""
        method = getattr(self._stub, type(call).__name__.removesuffix("Call"))
        return method(call, metadata=self._metadata, **options)

    async def ask(self, call: Any, **options: Any) -> Any:
        """Make a call that has one reply, and return that."""
        with self.translating_errors():
            return await self.send(call, **options)

    async def wait_for_info(self) -> pb.ShardInfo:
        """Return the rank's `Info`, however long that takes: its host may still be downloading the model."""
        with self.translating_errors():
            while True:
                try:
                    return await self.send(pb.InfoCall(), wait_for_ready=True, timeout=_TIMEOUT_SECONDS)
                except grpc.aio.AioRpcError as error:
                    if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                        raise
                if not self._is_local:
                    logger.info("Waiting for %s; if it is running, check its address and its TLS settings", self.name)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn the failure of an RPC inside the block into an `UnavailableError` that names the shard."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            verb = "refused" if error.code() in _REFUSAL_CODES else "failed"
            raise UnavailableError(f"{self.name} {verb}: {error.details()}") from error
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise UnavailableError(f"{self.name} is gone") from None  # its channel was closed under this call


class ShardClient:
    """Makes every call to every rank. As all give the same answers, those of rank 0 are used.

    It owns the connections, which are in rank order once `attach` has returned. When its `async with` block ends,
    the ranks that it attached to exit.
    """

    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections
        self._attach_rpcs: list[Any] = []  # held open, so that either side learns when the other is gone

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type | None, *_: object) -> None:
        """Close the connections. If the block was cancelled, and did not fail, tell the ranks that all is well."""
        if error_type is asyncio.CancelledError and self._attach_rpcs:
            with suppress(UnavailableError):
                await self._ask_all(pb.DetachCall(), timeout=_DETACH_TIMEOUT_SECONDS)
        for connection in self._connections:
            await connection.channel.close()

    async def attach(self, fingerprint: str, timeout_seconds: float | None) -> pb.ShardInfo:
        """Check that these are all the ranks of the right model, and only then claim them.

        `timeout_seconds` is the seconds to wait for them to answer, or None for no limit.
        """
        try:
            async with asyncio.timeout(timeout_seconds):
                infos = await asyncio.gather(*(connection.wait_for_info() for connection in self._connections))
        except TimeoutError:
            raise UnavailableError(f"the shards did not come back in {timeout_seconds} s (--shard-timeout)") from None
        self._check_ranks(infos, fingerprint)
        by_rank = {info.rank: connection for info, connection in zip(infos, self._connections, strict=True)}
        self._connections = [by_rank[rank] for rank in sorted(by_rank)]
        for connection in self._connections:
            rpc = connection.send(pb.AttachCall())
            self._attach_rpcs.append(rpc)
            with connection.translating_errors():
                await rpc.read()
        return infos[0]

    async def watch(self) -> None:
        """Raise as soon as any rank is gone, even while no call is being made."""

        async def watch_rank(rank: int) -> None:
            await self._attach_rpcs[rank].code()
            raise UnavailableError(f"{self._connections[rank].name} (rank {rank}) is gone")

        await asyncio.gather(*(watch_rank(rank) for rank in range(len(self._connections))))

    async def warm_up(self, call: pb.WarmupCall) -> pb.ShardInfo:
        return await self._ask_all(call)

    async def health(self, timeout_seconds: float = _TIMEOUT_SECONDS) -> pb.ShardHealth:
        return await self._ask_all(pb.HealthCall(), timeout=timeout_seconds)

    async def compile(self, grammar: str, grammar_id: int) -> str:
        """Return why the grammar cannot be compiled, or an empty string."""
        reply = await self._ask_all(pb.CompileCall(grammar=grammar, grammar_id=grammar_id))
        return reply.error

    def send(self, call: Call) -> AsyncIterator[pb.StepReply | pb.Done]:
        """Make one of the scheduler's calls at once. Its replies can be read later."""
        rpcs = [connection.send(call) for connection in self._connections]
        return self._read_replies(rpcs)

    def _check_ranks(self, infos: list[pb.ShardInfo], fingerprint: str) -> None:
        """Raise unless each rank of the model is there once, and all have our checkpoint and the same settings."""
        ranks = sorted(info.rank for info in infos)
        if ranks != list(range(infos[0].ranks)):
            raise UnavailableError(f"the model has {infos[0].ranks} ranks, but the shards given are the ranks {ranks}")
        for connection, info in zip(self._connections, infos, strict=True):
            if info.fingerprint != fingerprint:
                raise UnavailableError(
                    f"{connection.name} has another checkpoint; give both the same --model-id and --revision"
                )
        settings = {f"--device {info.device} --dtype {info.dtype}" for info in infos}
        if len(settings) > 1:
            raise UnavailableError(f"the shards differ: some have {' and some '.join(sorted(settings))}")
        if len({info.adapter for info in infos}) > 1:
            raise UnavailableError("the shards differ in their adapter; give all the same --lora")

    async def _ask_all(self, call: Any, **options: Any) -> Any:
        """Wait for every rank's reply, and return that of rank 0."""
        replies = await asyncio.gather(*(connection.ask(call, **options) for connection in self._connections))
        return replies[0]

    async def _read_replies(self, rpcs: list[Any]) -> AsyncIterator[pb.StepReply | pb.Done]:
        """Yield rank 0's replies, and wait for the call to end on every rank. Only rank 0 streams any."""
        for rank, (connection, rpc) in enumerate(zip(self._connections, rpcs, strict=True)):
            with connection.translating_errors():
                if isinstance(rpc, grpc.aio.UnaryStreamCall):
                    async for reply in rpc:
                        yield reply
                else:
                    reply = await rpc
                    if reply is not None and rank == 0:
                        yield reply
