"""The real router in a process of its own, in front of shards that have no model, for counting the router's costs."""

import asyncio
import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import grpc
import httpx
import psutil
import uvloop

from trifocal.cli.serve import serve
from trifocal.runtime.supervisor import RemoteShards
from trifocal_proto import CHANNEL_OPTIONS
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from trifocal_router.model_files import find_checkpoint
from trifocal_router.options import Options

STEP_SECONDS = 0.025  # so long that the router keeps up with 256 rows, and writes each token by itself
_PAGES = 100_000
_WORD_IDS = range(256, 300)  # in a twin's vocabulary


class StubShard(ShardServicer):
    """Gives each row one token a step, from the step in which it has the pixels of its request's images."""

    def __init__(self, info: pb.ShardInfo, tokens: Any) -> None:
        self._info = info
        self._tokens = tokens
        self._prefilling: dict[int, pb.NewRequest] = {}
        self._tokens_left: dict[int, int] = {}  # by request id
        self._digests: set[bytes] = set()
        self._steps = 0
        self._next_number = 0
        self._latest_number = 0  # of the calls that have arrived
        self._turns = asyncio.Condition()

    async def Info(self, call: Any, context: Any) -> pb.ShardInfo:
        return self._info

    Warmup = Info

    async def Attach(self, call: Any, context: Any) -> AsyncIterator[pb.Done]:
        yield pb.Done()
        await asyncio.Future()

    async def Health(self, call: Any, context: Any) -> pb.ShardHealth:
        return pb.ShardHealth(free_pages=_PAGES)

    async def Upload(self, pieces: Any, context: Any) -> pb.Done:
        async for _ in pieces:
            pass
        return pb.Done()

    async def Prefill(self, call: pb.PrefillCall, context: Any) -> pb.StepReply:
        await self._begin(call.number)
        self._prefilling |= {request.id: request for request in call.requests}
        self._digests |= {pixels.digest for pixels in call.pixels}
        reply = pb.StepReply()
        for request in list(self._prefilling.values()):
            missing = [image.digest for image in request.images if image.digest not in self._digests]
            for digest in missing:
                reply.wanted_images.add(request_id=request.id, digest=digest)
            if not missing:
                reply.prompts_done.add(request_id=request.id)
                self._tokens_left[request.id] = self._prefilling.pop(request.id).max_new_tokens
        await self._step(reply)
        await self._end()
        return reply

    async def Decode(self, call: pb.DecodeCall, context: Any) -> AsyncIterator[pb.StepReply]:
        await self._begin(call.number)
        for _ in range(call.steps):
            reply = pb.StepReply()
            await self._step(reply)
            if self._info.rank == 0:
                yield reply
            if self._info.ranks == 1 and self._latest_number > call.number:
                break
        await self._end()

    async def Concatenate(self, call: pb.ConcatenateCall, context: Any) -> pb.Done:
        await self._begin(call.number)
        await self._end()
        return pb.Done()

    async def Filter(self, call: pb.FilterCall, context: Any) -> pb.Done:
        await self._begin(call.number)
        for rows in call.rows:
            self._prefilling.pop(rows.request_id, None)
            self._tokens_left.pop(rows.request_id, None)
        await self._end()
        return pb.Done()

    async def _step(self, reply: pb.StepReply) -> None:
        await asyncio.sleep(STEP_SECONDS)
        self._steps += 1
        for request_id, left in self._tokens_left.items():
            token_id = _WORD_IDS[(request_id + self._steps) % len(_WORD_IDS)]
            finish = pb.FINISH_LENGTH if left == 1 else pb.FINISH_NONE
            reply.tokens.add(request_id=request_id, id=token_id, logprob=-0.1 * (token_id % 7), finish=finish)
        self._tokens_left = {request_id: left - 1 for request_id, left in self._tokens_left.items() if left > 1}
        if self._info.rank == 0:
            self._tokens.value += len(reply.tokens)
        reply.decoded_rows = len(reply.tokens)
        reply.prefilling_rows = len(self._prefilling)
        reply.free_pages = _PAGES
        reply.seconds = STEP_SECONDS

    async def _begin(self, number: int) -> None:
        self._latest_number = max(self._latest_number, number)
        async with self._turns:
            await self._turns.wait_for(lambda: self._next_number == number)

    async def _end(self) -> None:
        async with self._turns:
            self._next_number += 1
            self._turns.notify_all()


class StubServer(NamedTuple):
    port: int
    router: psutil.Process
    tokens: Any  # its `value` counts those that the shard has given


@contextmanager
def twin_folder() -> Iterator[Path]:
    """Yield a Qwen3-VL twin that has the real checkpoints' limit on pixels."""
    from tests.support.twins import write_qwen3_vl  # which imports torch, as the other processes need not

    with TemporaryDirectory() as name:
        folder = write_qwen3_vl(Path(name))
        path = folder / "preprocessor_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"max_pixels": 4096 * 4096}))
        yield folder


@contextmanager
def stub_server(model: Path, ranks: int = 1, in_router: Callable[[], Any] | None = None) -> Iterator[StubServer]:
    """Start the processes, and yield once they serve. `in_router` makes a coroutine to run on the router's loop."""
    from tests.support.servers import free_ports

    port = free_ports()
    context = multiprocessing.get_context("spawn")
    tokens = context.RawValue("q")
    with TemporaryDirectory() as sockets:
        addresses = [f"unix:{sockets}/{rank}" for rank in range(ranks)]
        router = context.Process(target=_run_router, args=[model, addresses, port, in_router])
        shards = [context.Process(target=_run_shard, args=[model, addresses, rank, tokens]) for rank in range(ranks)]
        for process in router, *shards:
            process.start()
        try:
            while not _is_ready(port):
                if not all(process.is_alive() for process in (router, *shards)):
                    raise RuntimeError("the router or a stub shard has failed to start")
                time.sleep(0.2)
            yield StubServer(port, psutil.Process(router.pid), tokens)
        finally:
            for process in router, *shards:
                process.kill()
                process.join()


def _is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


def _run_router(model: Path, addresses: list[str], port: int, in_router: Callable[[], Any] | None) -> None:
    class LoopWithGuest(uvloop.Loop):
        def run_forever(self) -> None:
            if in_router and threading.current_thread() is threading.main_thread():
                self.guest = self.create_task(in_router())
            super().run_forever()

    uvloop.Loop = LoopWithGuest
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    serve(Options(model_id=str(model), max_batch_rows=256), "127.0.0.1", port, 0, RemoteShards(addresses, ""))


def _run_shard(model: Path, addresses: list[str], rank: int, tokens: Any) -> None:
    info = pb.ShardInfo(
        device="cuda",
        dtype="bfloat16",
        vocab_size=320,
        max_total_tokens=32768,
        page_size=32,
        pages=_PAGES,
        decode_step_seconds=STEP_SECONDS,
        prompt_flops_per_second=1e14,
        rank=rank,
        ranks=len(addresses),
        fingerprint=find_checkpoint(str(model), None, ranks=None).fingerprint,
    )

    async def run() -> None:
        server = grpc.aio.server(options=CHANNEL_OPTIONS)
        add_ShardServicer_to_server(StubShard(info, tokens), server)
        server.add_insecure_port(addresses[rank])
        await server.start()
        await server.wait_for_termination()

    uvloop.run(run())
