"""OpenAI's routes."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing
from typing import Any

from fastapi import APIRouter, Request, Response

from trifocal_router import errors
from trifocal_router.api.monitoring import note_error
from trifocal_router.api.openai.reply import ChatReply, CompletionReply, Reply
from trifocal_router.api.openai.request import ChatBody, CompletionBody
from trifocal_router.api.spec import takes
from trifocal_router.api.tgi.headers import compute_headers, cost_headers
from trifocal_router.api.transport import EventStream, engine_of, json_reply, read_body, unless_disconnected
from trifocal_router.generation import Generation, Token

routes = APIRouter(prefix="/v1", tags=["OpenAI"])
Json = dict[str, Any]

_ERRORS: list[tuple[type[errors.RequestError], int, str, str | None]] = [
    (errors.TooLongError, 400, "invalid_request_error", "context_length_exceeded"),
    (errors.UnauthorizedError, 401, "invalid_request_error", "invalid_api_key"),
    (errors.NoRouteError, 404, "invalid_request_error", None),
    (errors.WrongMethodError, 405, "invalid_request_error", None),
    (errors.BodyTooLargeError, 413, "invalid_request_error", None),
    (errors.InvalidRequestError, 400, "invalid_request_error", None),
    (errors.OverloadedError, 429, "rate_limit_error", "rate_limit_exceeded"),
    (errors.UnavailableError, 503, "server_error", None),
    (errors.RequestError, 500, "server_error", None),
]


def error_reply(error: errors.RequestError) -> tuple[int, Json]:
    _, status, kind, code = next(entry for entry in _ERRORS if isinstance(error, entry[0]))
    param = str(error).split("`")[1] if str(error).startswith("`") else None
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


@routes.get("/models")
async def models(request: Request) -> Json:
    return {"object": "list", "data": [await model(request, engine_of(request).model_id)]}


@routes.get("/models/{name:path}")
async def model(request: Request, name: str) -> Json:
    if name != (model_id := engine_of(request).model_id):
        raise errors.NoRouteError(f"the only model is {model_id}")
    return {"id": model_id, "object": "model", "created": 0, "owned_by": model_id}


@routes.post("/chat/completions", openapi_extra=takes(ChatBody))
async def chat_completions(request: Request) -> Response:
    engine_of(request).check_room()
    return await answer(request, await read_body(request, ChatBody))


@routes.post("/completions", openapi_extra=takes(CompletionBody))
async def completions(request: Request) -> Response:
    engine_of(request).check_room()
    return await answer(request, await read_body(request, CompletionBody))


async def answer(request: Request, body: ChatBody | CompletionBody) -> Response:
    engine = engine_of(request)
    defaults = engine.checkpoint.generation_config

    async def start() -> Reply:
        if isinstance(body, ChatBody):
            requests = [await asyncio.to_thread(body.to_request, defaults)]
        else:
            marker, most = engine.prompts.processor.inline_marker, engine.options.max_client_batch_size
            requests = await asyncio.to_thread(body.to_requests, defaults, marker, most)
        generations = await engine.start_all(requests)
        for generation in generations:
            stack.callback(generation.end)
        if isinstance(body, ChatBody):
            return ChatReply(body, generations, engine.model_id)
        return CompletionReply(body, generations, engine.model_id)

    async def whole() -> Response:
        reply = await start()
        for generation in reply.generations:
            await generation.result()
        return await json_reply(reply.whole, compute_headers(engine, body.characters) | cost_headers(reply.generations))

    with ExitStack() as stack:
        if not body.stream:
            return await unless_disconnected(request.receive, whole())
        chunks = _chunks(await unless_disconnected(request.receive, start()))
        return EventStream(chunks, stack.pop_all().close, compute_headers(engine, body.characters))


async def _chunks(reply: Reply) -> AsyncGenerator[Json | str, None]:
    try:
        async with aclosing(_merged(reply.generations)) as tokens:
            async for number, token in tokens:
                yield reply.chunk(number, token)
        if reply.body.stream_options and reply.body.stream_options.include_usage:
            yield reply.last_chunk()
    except errors.RequestError as error:
        note_error(error)
        yield error_reply(error)[1]
    yield "[DONE]"


async def _merged(generations: list[Generation]) -> AsyncGenerator[tuple[int, Token], None]:
    """Their tokens as they come, each with the number of its generation."""
    if len(generations) == 1:
        async for token in generations[0]:
            yield 0, token
        return
    streams: list[AsyncIterator[Token]] = list(map(aiter, generations))
    pending = {asyncio.ensure_future(anext(stream, None)): number for number, stream in enumerate(streams)}
    try:
        while pending:
            for done in (await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]:
                number, following = pending.pop(done), done.result()
                if following:
                    pending[asyncio.ensure_future(anext(streams[number], None))] = number
                    yield number, following
    finally:
        for waiting in pending:
            waiting.cancel()
