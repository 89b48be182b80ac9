"""What the dialects share of HTTP: reading a body, noticing a disconnect, and server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypeVar

from fastapi import Request as HttpRequest
from fastapi import Response
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from trifocal_router.api.fields import Json
from trifocal_router.engine import Engine
from trifocal_router.errors import BodyTooLargeError, InvalidRequestError, NotJsonError, UnavailableError, describe

T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=BaseModel)

KEEP_ALIVE_SECONDS = 15.0
_SMALL_BODY_BYTES = 16 << 10
_MAX_COMMAS = 500_000


class ErrorReply(NamedTuple):
    """An error in a dialect's words. In a stream that has begun, only the body is sent, as an event."""

    status: int
    body: Json


def engine_of(http_request: HttpRequest) -> Engine:
    """Return the app's engine, or raise `UnavailableError` while it has none."""
    if http_request.app.state.engine is None:
        raise UnavailableError("the model is still loading")
    return http_request.app.state.engine


async def read_body(http_request: HttpRequest, body_type: type[BodyT]) -> BodyT:
    data = await read_bytes(http_request, engine_of(http_request).options.payload_limit)
    return await parse_body(data, body_type)


async def read_bytes(http_request: HttpRequest, limit: int) -> bytearray:
    """Return the body's bytes, and refuse it as soon as it is known to have more than `limit`."""
    too_large = BodyTooLargeError(f"the request's body is larger than the limit of {limit} bytes (--payload-limit)")
    if int(http_request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for chunk in http_request.stream():
        data += chunk
        if len(data) > limit:
            raise too_large
    return data


async def parse_body(data: bytearray, body_type: type[BodyT]) -> BodyT:
    """Parse and validate a JSON body. Unless it is small, that happens on another thread."""
    if len(data) < _SMALL_BODY_BYTES:
        return _parse_json(data, body_type)
    return await asyncio.to_thread(_parse_json, data, body_type)


def _parse_json(data: bytearray, body_type: type[BodyT]) -> BodyT:
    if data.count(b",") > _MAX_COMMAS:  # parsing holds the GIL, and its time grows with the items
        raise BodyTooLargeError(f"the request's body has more than the limit of {_MAX_COMMAS} commas")
    encoding = json.detect_encoding(bytes(data[:4]))  # PowerShell writes UTF-16, or UTF-8 with a mark
    text = data if encoding == "utf-8" else data.decode(encoding, "replace")
    try:
        return body_type.model_validate_json(text)
    except ValidationError as error:
        complaint = describe(error)
        if "recursion limit" in complaint:
            raise InvalidRequestError("the body is nested more deeply than any --max-json-depth allows") from None
        if error.errors(include_input=False)[0]["type"] == "json_invalid":
            raise NotJsonError(complaint) from None
        raise InvalidRequestError(complaint) from None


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


async def json_reply(build: Callable[[], Any], headers: dict[str, str] | None = None) -> Response:
    """Return a response with the JSON of what `build` returns.

    It is built on another thread, and encoded there piece by piece: `json.dumps` could hold the GIL for seconds.
    """
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    content = await asyncio.to_thread(lambda: "".join(encoder.iterencode(build())))
    return Response(content, headers=headers, media_type="application/json")


def event_text(event: Any) -> str:
    """Return a server-sent event whose data is the value as JSON, or as it is if it is text."""
    data = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
    return f"data: {data}\n\n"


class EventStream(Response):
    """A response of server-sent events, with a comment to keep the connection alive whenever it has long been silent.

    However the stream ends, a disconnect included, `on_close` is called.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncGenerator[Any, None],
        on_close: Callable[[], object] = lambda: None,
        headers: dict[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"} | (headers or {}))
        self._events = events
        self._on_close = on_close
        self._last_write = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await unless_disconnected(receive, self._stream(send))
        finally:
            self._on_close()

    async def _stream(self, send: Send) -> None:
        self._last_write = time.monotonic()
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    await self._write(send, event_text(event))
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_write + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_write + KEEP_ALIVE_SECONDS:
                await self._write(send, ":\n\n")

    async def _write(self, send: Send, text: str) -> None:
        self._last_write = time.monotonic()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
