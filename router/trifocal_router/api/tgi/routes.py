"""TGI's routes."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from importlib import metadata
from itertools import count
from typing import Any

from fastapi import APIRouter, Request, Response

from trifocal_router import errors
from trifocal_router.api.monitoring import note_error
from trifocal_router.api.spec import takes
from trifocal_router.api.tgi.headers import compute_headers, cost_headers
from trifocal_router.api.tgi.reply import token_event, whole_reply
from trifocal_router.api.tgi.request import CompatibleBody, GenerateBody, markdown_prompt
from trifocal_router.api.transport import EventStream, engine_of, json_reply, read_body, unless_disconnected
from trifocal_router.engine import Engine
from trifocal_router.generation import Generation
from trifocal_router.intake.limits import longest_prompt
from trifocal_router.request import ChatPrompt, RawPrompt

routes = APIRouter(tags=["TGI"])
Json = dict[str, Any]

_STATUSES = {errors.NotJsonError: 400, errors.BodyTooLargeError: 413}


def error_reply(error: errors.RequestError) -> tuple[int, Json]:
    def reply(status: int, kind: str, message: str = str(error)) -> tuple[int, Json]:
        return status, {"error": message, "error_type": kind}

    match error:
        case errors.TooLongError(new_tokens=None):
            message = f"`inputs` must have less than {error.limit} tokens. Given: {error.prompt_tokens} ({error.flags})"
        case errors.TooLongError():
            message = (
                f"`inputs` tokens + `max_new_tokens` must be <= {error.limit}. "
                f"Given: {error.prompt_tokens} `inputs` tokens and {error.new_tokens} `max_new_tokens` ({error.flags})"
            )
        case errors.UnauthorizedError():
            return reply(401, "unauthorized")
        case errors.NoRouteError() | errors.WrongMethodError():
            return reply(404 if isinstance(error, errors.NoRouteError) else 405, "not_found")
        case errors.InvalidRequestError():
            message = str(error)
        case errors.OverloadedError():
            return reply(429, "overloaded", "Model is overloaded")
        case errors.UnavailableError():
            return reply(503, "healthcheck", f"unhealthy: {error}")
        case _:
            return reply(424, "generation", f"Request failed during generation: {error}")
    return reply(_STATUSES.get(type(error), 422), "validation", f"Input validation error: {message}")


@routes.get("/")
@routes.get("/ping")
@routes.get("/health")
async def health(request: Request) -> Response:
    """200 once the model is ready, and while its shard answers; otherwise 503."""
    await engine_of(request).health()
    return Response()


@routes.get("/info")
async def info(request: Request) -> Json:
    engine = engine_of(request)
    return {
        "model_id": engine.model_id,
        "model_sha": engine.checkpoint.sha,
        "model_pipeline_tag": "image-text-to-text",
        "max_concurrent_requests": engine.max_concurrent_requests,
        "max_best_of": engine.options.max_best_of,
        "max_stop_sequences": engine.options.max_stop_sequences,
        "max_input_tokens": longest_prompt(engine.info, engine.options.max_input_tokens),
        "max_total_tokens": engine.info.max_total_tokens,
        "validation_workers": engine.image_workers,
        "max_client_batch_size": engine.options.max_client_batch_size,
        "router": "trifocal",
        "version": metadata.version("trifocal"),
        "sha": None,
        "docker_label": None,
        "max_batch_total_tokens": engine.info.pages * engine.info.page_size,
        "max_pixels": engine.prompts.processor.max_pixels,
        "num_shard": engine.info.ranks,
        "device": engine.info.device,
        "dtype": engine.info.dtype,
        "quantize": engine.options.quantize,
        "kernels": engine.info.kernels,
    }


@routes.post("/generate", openapi_extra=takes(GenerateBody))
async def generate(request: Request) -> Response:
    engine_of(request).check_room()
    return await _whole(request, await read_body(request, GenerateBody), in_a_list=False)


@routes.post("/generate_stream", openapi_extra=takes(GenerateBody))
async def generate_stream(request: Request) -> Response:
    """As in TGI, a request that is well formed gets a 200, and any error comes as an event."""
    return _stream(engine_of(request), await read_body(request, GenerateBody))


@routes.post("/", openapi_extra=takes(CompatibleBody))
async def generate_or_stream(request: Request) -> Response:
    """A stream if `stream` is true, and otherwise the reply of `/generate` in a list."""
    return await answer_compatibly(request, await read_body(request, CompatibleBody))


@routes.post("/tokenize", openapi_extra=takes(GenerateBody))
async def tokenize(request: Request) -> Response:
    """Offsets count bytes of the text in which images have been expanded."""
    engine, body = engine_of(request), await read_body(request, GenerateBody)
    prompt = await asyncio.to_thread(markdown_prompt, body.inputs, engine.prompts.processor.inline_marker)
    tokens = await tokens_of(engine, replace(prompt, max_pixels=body.parameters.max_pixels))
    return await json_reply(lambda: tokens)


async def answer_compatibly(request: Request, body: CompatibleBody) -> Response:
    return _stream(engine_of(request), body) if body.stream else await _whole(request, body, in_a_list=True)


async def tokens_of(engine: Engine, source: RawPrompt | ChatPrompt) -> list[Json]:
    def listed(ids: list[int]) -> list[Json]:
        tokens, stop = [], 0
        for index, id_ in enumerate(ids):
            data = tokenizer.token_bytes(id_) if index >= added else b""
            start, stop = stop, stop + len(data)
            tokens.append({"id": id_, "text": data.decode(errors="replace"), "start": start, "stop": stop})
        return tokens

    tokenizer = engine.prompts.tokenizer
    added = len(tokenizer.opening_ids) if isinstance(source, RawPrompt) else 0
    return await asyncio.to_thread(listed, (await engine.tokenize(source)).token_ids.tolist())


async def _whole(request: Request, body: GenerateBody, in_a_list: bool) -> Response:
    def content(generation: Generation) -> Json | list[Json]:
        reply = whole_reply(body, generation)
        return [reply] if in_a_list else reply

    async def answer() -> Response:
        generation = await _start(engine, body, streamed=False)
        await generation.result()
        headers = compute_headers(engine, len(body.inputs)) | cost_headers([generation])
        return await json_reply(lambda: content(generation), headers)

    engine = engine_of(request)
    return await unless_disconnected(request.receive, answer())


def _stream(engine: Engine, body: GenerateBody) -> Response:
    return EventStream(_events(engine, body), headers=compute_headers(engine, len(body.inputs)))


async def _start(engine: Engine, body: GenerateBody, streamed: bool) -> Generation:
    engine.check_room()
    if (body.parameters.truncate or 0) > (limit := longest_prompt(engine.info, engine.options.max_input_tokens)):
        raise errors.InvalidRequestError(
            f"`truncate` must be strictly positive and less than {limit}. Given: {body.parameters.truncate}"
        )
    marker = engine.prompts.processor.inline_marker
    return await engine.start(await asyncio.to_thread(body.to_request, marker, engine.options, streamed))


async def _events(engine: Engine, body: GenerateBody) -> AsyncGenerator[Json, None]:
    generation = None
    try:
        generation = await _start(engine, body, streamed=True)
        indexes = count(1)
        async for token in generation:
            if token.choice == 0:
                yield token_event(body, generation, token, next(indexes))
    except errors.RequestError as error:
        note_error(error)
        yield error_reply(error)[1]
    finally:
        if generation:
            generation.end()
