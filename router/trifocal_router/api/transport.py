"""What the dialects share of HTTP: reading a body, noticing a disconnect, and server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from trifocal_router.engine import Engine
from trifocal_router.errors import BodyTooLargeError, InvalidRequestError, NotJsonError, UnavailableError, describe

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

_SMALL_BYTES = 16 << 10
_MOST_ITEMS = 500_000
KEEP_ALIVE_SECONDS = 15.0


def engine_of(request: Request) -> Engine:
    if request.app.state.engine is None:
        raise UnavailableError("the model is still loading")
    return request.app.state.engine


async def read_body(request: Request, model: type[Body]) -> Body:
    return await parse_body(await read_bytes(request, engine_of(request).options.payload_limit), model)


async def read_bytes(request: Request, limit: int) -> bytearray:
    too_large = BodyTooLargeError(f"the request's body is larger than the limit of {limit} bytes (--payload-limit)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise too_large
    return data


async def parse_body(data: bytearray, model: type[Body]) -> Body:
    """Unless it is small, on another thread."""
    return _parse_json(data, model) if len(data) < _SMALL_BYTES else await asyncio.to_thread(_parse_json, data, model)


def _parse_json(data: bytearray, model: type[Body]) -> Body:
    if data.count(b",") > _MOST_ITEMS:  # parsing holds the GIL, and its time grows with the items
        raise BodyTooLargeError(f"the request's body has more than the limit of {_MOST_ITEMS} commas")
    try:
        encoding = json.detect_encoding(bytes(data[:4]))  # PowerShell writes UTF-16, or UTF-8 with a mark
        return model.model_validate_json(data if encoding == "utf-8" else data.decode(encoding, "replace"))
    except ValidationError as error:
        if "recursion limit" in (complaint := describe(error)):
            raise InvalidRequestError("the body is nested more deeply than any --max-json-depth allows") from None
        kind = NotJsonError if error.errors(include_input=False)[0]["type"] == "json_invalid" else InvalidRequestError
        raise kind(complaint) from None


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Do the work, but cancel it if the client leaves. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, watcher = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def json_reply(build: Callable[[], Any], headers: dict[str, str] | None = None) -> Response:
    """Built and encoded on another thread, piece by piece: `dumps` could hold the GIL for seconds."""
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    content = await asyncio.to_thread(lambda: "".join(encoder.iterencode(build())))
    return Response(content, headers=headers, media_type="application/json")


def event_text(event: Any) -> str:
    return f"data: {event if isinstance(event, str) else json.dumps(event, separators=(',', ':'))}\n\n"


class EventStream(Response):
    """Sends each event as JSON, or as it is if it is text. Calls `on_close` however the stream ends."""

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncGenerator[Any, None],
        on_close: Callable[[], object] = lambda: None,
        headers: dict[str, str] | None = None,
    ) -> None:
        self._events, self._on_close = events, on_close
        self.status_code, self.background = 200, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"} | (headers or {}))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await unless_disconnected(receive, self._stream(send))
        finally:
            self._on_close()

    async def _stream(self, send: Send) -> None:
        last_sent = time.monotonic()

        async def write(text: str) -> None:
            nonlocal last_sent
            last_sent = time.monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= last_sent + KEEP_ALIVE_SECONDS:
                    await write(":\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ticker = asyncio.create_task(keep_alive())
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    await write(event_text(event))
        finally:
            ticker.cancel()
        await send({"type": "http.response.body", "body": b""})
