"""The router's end of the gRPC connections, one to each rank."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Self

import grpc
import numpy as np

from trifocal_proto import CHANNEL_OPTIONS, KEEPALIVE_OPTIONS, token_metadata
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardStub
from trifocal_proto.uploads import UPLOAD_METHOD, serialized_pieces
from trifocal_router.errors import UnavailableError
from trifocal_router.scheduling.pixel_transfers import Upload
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
_UPLOADS_AT_ONCE = 4  # so that a small image does not wait for a large one
_REFUSAL_CODES = grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED


class Connection:
    """The gRPC channels to one rank, on a Unix socket or TCP. They use TLS if there are certificates to trust.

    Uploads have a channel of their own, which threads drive, so that neither the event loop nor a call waits for them.
    """

    def __init__(self, address: str, token: str = "", trusted_certificates: bytes | None = None) -> None:
        self._is_local = address.startswith("unix:")
        self.name = "the shard" if self._is_local else f"the shard at {address}"
        options = _CLIENT_OPTIONS if self._is_local else _CLIENT_OPTIONS + KEEPALIVE_OPTIONS
        upload_options = [*options, ("grpc.use_local_subchannel_pool", 1)]  # or the two might share a socket
        if trusted_certificates is None:
            self._channel = grpc.aio.insecure_channel(address, options)
            self._upload_channel = grpc.insecure_channel(address, upload_options)
        else:
            credentials = grpc.ssl_channel_credentials(trusted_certificates)
            self._channel = grpc.aio.secure_channel(address, credentials, options)
            self._upload_channel = grpc.secure_channel(address, credentials, upload_options)
        self._stub = ShardStub(self._channel)
        self._upload: Any = self._upload_channel.stream_unary(UPLOAD_METHOD)  # with no serializer, it takes bytes
        self._metadata = token_metadata(token)

    async def close(self) -> None:
        """Close the channels, which fails the calls and uploads on them."""
        # This blocks while an upload is stuck in the socket of a rank that hangs.
        threading.Thread(target=self._upload_channel.close, name="close", daemon=True).start()
        await self._channel.close()

    def start_upload(self, pieces: list[bytes]) -> grpc.Future:
        """Start an `Upload` of messages that are serialized already."""
        return self._upload.future(iter(pieces), metadata=tuple(self._metadata))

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

    def failure(self, error: grpc.RpcError) -> UnavailableError:
        """Return an RPC's error as one that names the shard."""
        verb = "refused" if error.code() in _REFUSAL_CODES else "failed"
        return UnavailableError(f"{self.name} {verb}: {error.details()}")

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn the failure of an RPC inside the block into an `UnavailableError` that names the shard."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self.failure(error) from error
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
        self._upload_threads = ThreadPoolExecutor(_UPLOADS_AT_ONCE, "upload")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type | None, *_: object) -> None:
        """Close the connections. If the block was cancelled, and did not fail, tell the ranks that all is well."""
        if error_type is asyncio.CancelledError and self._attach_rpcs:
            with suppress(UnavailableError):
                await self._ask_all(pb.DetachCall(), timeout=_DETACH_TIMEOUT_SECONDS)
        self._upload_threads.shutdown(wait=False, cancel_futures=True)
        for connection in self._connections:
            await connection.close()

    async def attach(
        self, fingerprint: str, adapter_names: Sequence[str], timeout_seconds: float | None
    ) -> pb.ShardInfo:
        """Check that these are all the ranks of the right model, with the right adapters, and only then claim them.

        `timeout_seconds` is the seconds to wait for them to answer, or None for no limit.
        """
        try:
            async with asyncio.timeout(timeout_seconds):
                infos = await asyncio.gather(*(connection.wait_for_info() for connection in self._connections))
        except TimeoutError:
            raise UnavailableError(f"the shards did not come back in {timeout_seconds} s (--shard-timeout)") from None
        self._check_ranks(infos, fingerprint, adapter_names)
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

    async def upload(self, upload: Upload) -> None:
        """Return once every rank has the pixels."""
        await asyncio.get_running_loop().run_in_executor(self._upload_threads, self._upload, upload)

    def _upload(self, upload: Upload) -> None:
        pixels = np.ascontiguousarray(upload.pixels).reshape(-1)
        pieces = list(serialized_pieces(upload.id, pixels.data))
        rpcs = [connection.start_upload(pieces) for connection in self._connections]
        for connection, rpc in zip(self._connections, rpcs, strict=True):
            try:
                rpc.result()
            except grpc.RpcError as error:
                raise connection.failure(error) from error
        while pieces:
            pieces.pop()  # freeing them all at once would hold the GIL

    def _check_ranks(self, infos: list[pb.ShardInfo], fingerprint: str, adapter_names: Sequence[str]) -> None:
        """Raise unless each rank of the model is there once, and all have our checkpoint and the same settings."""
        ranks = sorted(info.rank for info in infos)
        if ranks != list(range(infos[0].ranks)):
            raise UnavailableError(f"the model has {infos[0].ranks} ranks, but the shards given are the ranks {ranks}")
        for connection, info in zip(self._connections, infos, strict=True):
            if info.fingerprint != fingerprint:
                raise UnavailableError(
                    f"{connection.name} has another checkpoint; give both the same --model-id and --revision"
                )
            if list(info.lora_modules) != list(adapter_names):
                raise UnavailableError(
                    f"{connection.name} has the adapters {list(info.lora_modules)}, and the router "
                    f"{list(adapter_names)}; give both the same --lora-modules, in the same order"
                )
        settings = {f"--device {info.device} --dtype {info.dtype}" for info in infos}
        if len(settings) > 1:
            raise UnavailableError(f"the shards differ: some have {' and some '.join(sorted(settings))}")
        if len({info.adapter for info in infos}) > 1:
            raise UnavailableError("the shards differ in their adapter; give all the same --lora and --lora-modules")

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
