"""What the dialects share of HTTP: noticing a disconnect, JSON, and server-sent events."""

import asyncio
import io
import json
import time
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from trifocal_router.api.fields import Json
from trifocal_router.engine import Engine
from trifocal_router.errors import UnavailableError

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 15.0
_PIECES_PER_WRITE = 4096
_EVENTS_PER_TURN = 32  # after which a stream yields the event loop, although it may have more ready


class ErrorReply(NamedTuple):
    """An error in a dialect's words. In a stream that has begun, only the body is sent, as an event."""

    status: int
    body: Json


def engine_of(http_request: HttpRequest) -> Engine:
    """Return the app's engine, or raise `UnavailableError` while it has none."""
    if http_request.app.state.engine is None:
        raise UnavailableError("the model is still loading")
    return http_request.app.state.engine


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Do the work, but cancel it and raise `ClientDisconnect` if the client leaves. The body must have been read."""
    task = asyncio.create_task(work)

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(cancel_on_disconnect())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


def encode_json(value: Any, is_event: bool) -> bytes:
    """Return a value's JSON, for a worker thread. It is written piece by piece, as `json.dumps` holds the GIL.

    A function in the value stands for what it returns, so that the parts of a large reply are not all built at once.
    An event is in ASCII, since some clients also take Unicode's line separators for the end of a line.
    """
    encoder = json.JSONEncoder(
        ensure_ascii=is_event, allow_nan=False, separators=(",", ":"), default=lambda part: part()
    )
    pieces = encoder.iterencode(value)
    file = io.BytesIO()
    while text := "".join(islice(pieces, _PIECES_PER_WRITE)):
        file.write(text.encode())
    return file.getvalue()


def event_bytes(event: Any) -> bytes:
    """Return a server-sent event whose data is the value as JSON, or as it is if it is bytes."""
    data = event if isinstance(event, bytes) else json.dumps(event, separators=(",", ":")).encode()
    return b"data: %b\n\n" % data


class EventStream(Response):
    """A response of server-sent events, with a comment to keep the connection alive when it has long been silent."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[Any, None], headers: dict[str, str] | None = None) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"} | (headers or {}))
        self._events = events
        self._last_write = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await unless_disconnected(receive, self._stream(send))

    async def _stream(self, send: Send) -> None:
        self._last_write = time.monotonic()
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async with aclosing(self._events) as events:
                sent = 0
                async for event in events:
                    await self._write(send, event_bytes(event))
                    sent += 1
                    if sent % _EVENTS_PER_TURN == 0:
                        await asyncio.sleep(0)
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_write + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_write + KEEP_ALIVE_SECONDS:
                await self._write(send, b":\n\n")

    async def _write(self, send: Send, data: bytes) -> None:
        self._last_write = time.monotonic()
        await send({"type": "http.response.body", "body": data, "more_body": True})
