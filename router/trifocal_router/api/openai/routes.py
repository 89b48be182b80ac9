"""OpenAI's routes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from trifocal_router.api.fields import Json
from trifocal_router.api.monitoring import note_error
from trifocal_router.api.openai.errors import error_reply
from trifocal_router.api.openai.reply import ChatReply, CompletionReply, Reply
from trifocal_router.api.openai.request import ChatBody, CompletionBody
from trifocal_router.api.spec import body_spec
from trifocal_router.api.tgi.headers import compute_headers, cost_headers
from trifocal_router.api.transport import EventStream, engine_of, json_reply, read_body, unless_disconnected
from trifocal_router.choice import Token
from trifocal_router.engine import Engine
from trifocal_router.errors import NoRouteError, RequestError
from trifocal_router.generation import Generation
from trifocal_router.request import Request

routes = APIRouter(prefix="/v1", tags=["OpenAI"])


@routes.get("/models")
async def models(http_request: HttpRequest) -> Json:
    return {"object": "list", "data": [_model_card(engine_of(http_request).model_id)]}


@routes.get("/models/{name:path}")
async def model(http_request: HttpRequest, name: str) -> Json:
    model_id = engine_of(http_request).model_id
    if name != model_id:
        raise NoRouteError(f"the only model is {model_id}")
    return _model_card(model_id)


@routes.post("/chat/completions", openapi_extra=body_spec(ChatBody))
async def chat_completions(http_request: HttpRequest) -> Response:
    engine_of(http_request).check_room()  # before a large body is read
    return await answer(http_request, await read_body(http_request, ChatBody))


@routes.post("/completions", openapi_extra=body_spec(CompletionBody))
async def completions(http_request: HttpRequest) -> Response:
    engine_of(http_request).check_room()  # before a large body is read
    return await answer(http_request, await read_body(http_request, CompletionBody))


async def answer(http_request: HttpRequest, body: ChatBody | CompletionBody) -> Response:
    """Answer a body, whole or as a stream. A stream begins only after intake, so that a refusal has its status."""
    engine = engine_of(http_request)
    with ExitStack() as cleanup:
        if not body.stream:
            return await unless_disconnected(http_request.receive, _answer_whole(engine, body, cleanup))
        reply = await unless_disconnected(http_request.receive, _start(engine, body, cleanup))
        headers = compute_headers(engine, body.characters)
        return EventStream(_chunks(reply), on_close=cleanup.pop_all().close, headers=headers)


def _model_card(model_id: str) -> Json:
    return {"id": model_id, "object": "model", "created": 0, "owned_by": model_id}


async def _start(engine: Engine, body: ChatBody | CompletionBody, cleanup: ExitStack) -> Reply:
    """Start a generation for each of the body's prompts. Closing `cleanup` cancels those that still run."""
    requests = await asyncio.to_thread(_translate, engine, body)
    generations = await engine.start_all(requests)
    for generation in generations:
        cleanup.callback(generation.end)
    if isinstance(body, ChatBody):
        return ChatReply(body, generations, engine.model_id)
    return CompletionReply(body, generations, engine.model_id)


def _translate(engine: Engine, body: ChatBody | CompletionBody) -> list[Request]:
    generation_config = engine.checkpoint.generation_config
    if isinstance(body, ChatBody):
        return [body.to_request(generation_config)]
    image_marker = engine.prompts.processor.inline_marker
    return body.to_requests(generation_config, image_marker, engine.options.max_client_batch_size)


async def _answer_whole(engine: Engine, body: ChatBody | CompletionBody, cleanup: ExitStack) -> Response:
    reply = await _start(engine, body, cleanup)
    for generation in reply.generations:
        await generation.result()
    headers = compute_headers(engine, body.characters) | cost_headers(reply.generations)
    return await json_reply(reply.whole, headers)


async def _chunks(reply: Reply) -> AsyncGenerator[Json | str, None]:
    try:
        async with aclosing(_interleave(reply.generations)) as tokens:
            async for prompt_index, token in tokens:
                yield reply.chunk(prompt_index, token)
        if reply.body.stream_options and reply.body.stream_options.include_usage:
            yield reply.usage_chunk()
    except RequestError as error:
        note_error(error)
        yield error_reply(error).body
    yield "[DONE]"


async def _interleave(generations: list[Generation]) -> AsyncGenerator[tuple[int, Token], None]:
    """Yield the tokens of all the generations as they come, each with the index of its generation."""
    if len(generations) == 1:  # the usual case needs no task for each token
        async for token in generations[0]:
            yield 0, token
        return

    streams = [aiter(generation) for generation in generations]
    pending: dict[asyncio.Future[Token | None], int] = {}

    def ask_for_next(index: int) -> None:
        pending[asyncio.ensure_future(anext(streams[index], None))] = index

    for index in range(len(streams)):
        ask_for_next(index)
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for future in done:
                index = pending.pop(future)
                next_token = future.result()
                if next_token:
                    ask_for_next(index)
                    yield index, next_token
    finally:
        for future in pending:
            future.cancel()
