"""The costly client. It sends bytes that were built beforehand, and discards replies without parsing them."""

import asyncio
import json
import re
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import httpx

from bench.workload import Json

_CHUNK_BYTES = 256 << 10
_KEPT_BYTES = 4096  # of a reply's end, in which an error is found although it came in two pieces
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_ERROR_EVENT = re.compile(rb'data: (\{"error".*)\n')
_REFUSAL_TYPE = re.compile(r'type": ?"(validation|overloaded|invalid_request_error|rate_limit_error)"')


@dataclass(frozen=True)
class RawRequest:
    head: bytes
    body: bytes
    is_endless: bool = False  # the body is sent over and over
    reads_answer: bool = True


@dataclass
class Outcome:
    """What one request got."""

    status: int | None = None
    ending: str = "left"  # by the client; or "closed", by the server; or "" after a whole reply
    error: str = ""  # the body of a refusal, or a stream's error event

    @property
    def label(self) -> str:
        event = "error event" if self.status == 200 and self.error else ""
        return " ".join(str(word) for word in (self.status, event, self.ending) if word)

    @property
    def is_server_error(self) -> bool:
        if self.status == 200:
            return bool(self.error) and not _REFUSAL_TYPE.search(self.error)
        return self.status is not None and (self.status == 424 or self.status >= 500)


def post(route: str, body: Json | bytes, headers: dict[str, str] | None = None) -> RawRequest:
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    fields = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": len(data)} | (headers or {})
    lines = [f"POST {route} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return RawRequest("\r\n".join(lines).encode(), data)


def summary(outcomes: Sequence[Outcome]) -> str:
    """Return the outcomes in a few words, such as `3x 200, 1x 200 left`."""
    labels = Counter(outcome.label for outcome in outcomes)
    return ", ".join(f"{number}x {label}" for label, number in sorted(labels.items()))


class CostlyClient:
    """Sends all its requests at once, on a thread of its own. At the end of its `with` it closes every connection."""

    def __init__(self, url: str, requests: Sequence[RawRequest], is_repeated: bool) -> None:
        self.outcomes: list[Outcome] = []
        self._url = httpx.URL(url)
        self._requests = requests
        self._is_repeated = is_repeated
        self._leave = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave.set()
        self._thread.join()

    def wait(self, seconds: float) -> bool:
        """Wait at most so long for all the answers, and return whether they have come."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    async def _run(self) -> None:
        pending = {asyncio.create_task(self._keep_sending(request)) for request in self._requests}
        while pending and not self._leave.is_set():
            _, pending = await asyncio.wait(pending, timeout=0.05)

    async def _keep_sending(self, request: RawRequest) -> None:
        while True:
            outcome = Outcome()
            self.outcomes.append(outcome)
            try:
                await self._exchange(request, outcome)
            except OSError:
                outcome.ending = "closed"
            if not self._is_repeated or outcome.ending:
                return

    async def _exchange(self, request: RawRequest, outcome: Outcome) -> None:
        """Read while sending, since the server may answer before it has taken the whole body, or never take it."""
        with socket.socket(socket.AF_INET6 if ":" in self._url.host else socket.AF_INET) as connection:
            connection.setblocking(False)
            if not request.reads_answer:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await asyncio.get_running_loop().sock_connect(connection, (self._url.host, self._url.port))
            sending = asyncio.create_task(_send(connection, request))
            try:
                await _read_reply(connection, request, outcome)
            finally:
                sending.cancel()
                await asyncio.wait([sending])


async def _send(connection: socket.socket, request: RawRequest) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):  # the reply, or the lack of one, tells why the server closed the connection
        await loop.sock_sendall(connection, request.head)
        await loop.sock_sendall(connection, request.body)
        while request.is_endless:
            await asyncio.sleep(0)
            await loop.sock_sendall(connection, request.body)


async def _read_reply(connection: socket.socket, request: RawRequest, outcome: Outcome) -> None:
    """Fill in the outcome as the reply comes, so that it is right whenever the client leaves."""
    data = b""
    while b"\r\n\r\n" not in data:
        data += await _receive(connection)
    head, _, data = data.partition(b"\r\n\r\n")
    outcome.status = int(head.split()[1])
    length = _CONTENT_LENGTH.search(head)
    received = len(data)
    while True:
        if outcome.status != 200:
            outcome.error = data.decode(errors="replace")
        elif event := _ERROR_EVENT.search(data):
            outcome.error = event[1].decode(errors="replace")
        is_whole = received >= int(length[1]) if length else data.endswith(_LAST_CHUNK)
        if is_whole:
            outcome.ending = ""
            return
        if outcome.status == 200 and not request.reads_answer:
            await asyncio.Event().wait()
        piece = await _receive(connection)
        received += len(piece)
        data = data[-_KEPT_BYTES:] + piece


async def _receive(connection: socket.socket) -> bytes:
    await asyncio.sleep(0)  # a socket that always has data would otherwise keep the loop to itself
    data = await asyncio.get_running_loop().sock_recv(connection, _CHUNK_BYTES)
    if not data:
        raise ConnectionResetError
    return data
