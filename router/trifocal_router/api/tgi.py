"""TGI's routes."""

import asyncio
from collections.abc import AsyncGenerator
from importlib import metadata
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from trifocal_router.api.monitoring import note_error
from trifocal_router.api.tgi_request import GenerateBody
from trifocal_router.api.transport import (
    BodyTooLargeError,
    EventStream,
    NotJsonError,
    engine_of,
    read_body,
    unless_disconnected,
)
from trifocal_router.engine import Engine
from trifocal_router.errors import InvalidRequestError, OverloadedError, RequestError, TooLongError, UnavailableError
from trifocal_router.generation import Choice, Generation, Token
from trifocal_router.request import MAX_CHOICES, MAX_STOP_STRINGS

routes = APIRouter()
Json = dict[str, Any]

_FINISH_REASONS = {"length": "length", "stop_token": "eos_token", "stop_string": "stop_sequence"}


def error_reply(error: RequestError) -> tuple[int, Json]:
    match error:
        case TooLongError(new_tokens=None):
            message = f"`inputs` must have less than {error.limit} tokens. Given: {error.prompt_tokens}"
        case TooLongError():
            message = (
                f"`inputs` tokens + `max_new_tokens` must be <= {error.limit}. "
                f"Given: {error.prompt_tokens} `inputs` tokens and {error.new_tokens} `max_new_tokens`"
            )
        case InvalidRequestError():
            message = str(error)
        case OverloadedError():
            return 429, {"error": "Model is overloaded", "error_type": "overloaded"}
        case UnavailableError():
            return 503, {"error": f"unhealthy: {error}", "error_type": "healthcheck"}
        case _:
            return 424, {"error": f"Request failed during generation: {error}", "error_type": "generation"}
    status = {BodyTooLargeError: 413, NotJsonError: 400}.get(type(error), 422)
    return status, {"error": f"Input validation error: {message}", "error_type": "validation"}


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
        "max_best_of": MAX_CHOICES,
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_input_tokens": engine.info.max_total_tokens - 1,
        "max_total_tokens": engine.info.max_total_tokens,
        "validation_workers": engine.image_workers,
        "max_client_batch_size": 1,
        "router": "trifocal",
        "version": metadata.version("trifocal"),
        "sha": None,
        "docker_label": None,
        "max_batch_total_tokens": engine.info.pages * engine.info.page_size,
        "max_pixels": engine.prompts.processor.max_pixels,
        "num_shard": engine.info.ranks,
        "device": engine.info.device,
        "dtype": engine.info.dtype,
        "kernels": engine.info.kernels,
    }


@routes.post("/generate")
async def generate(request: Request) -> Response:
    engine = engine_of(request)
    engine.check_room()
    body = await read_body(request, GenerateBody)

    async def answer() -> Response:
        generation = await _start(engine, body, streamed=False)
        best, *others = await generation.result()
        reply: Json = {"generated_text": _full_text(body, best)}
        if body.parameters.details or body.parameters.decoder_input_details:
            reply["details"] = _details(generation, best) | _other_sequences(body, generation, others)
        return JSONResponse(reply, headers=_compute_headers(engine, body) | _cost_headers(generation, best))

    return await unless_disconnected(request.receive, answer())


@routes.post("/generate_stream")
async def generate_stream(request: Request) -> Response:
    """As in TGI, a request that is well formed gets a 200, and any error comes as an event."""
    engine, body = engine_of(request), await read_body(request, GenerateBody)
    return EventStream(_events(engine, body), headers=_compute_headers(engine, body))


def _compute_headers(engine: Engine, body: GenerateBody) -> dict[str, str]:
    return {
        "x-compute-type": f"{engine.info.ranks}-{engine.info.device}",
        "x-compute-characters": str(len(body.inputs)),
    }


def _cost_headers(generation: Generation, best: Choice) -> dict[str, str]:
    timeline = generation.timeline
    total, inference = timeline.stages[-1].end, timeline.seconds_in("prefill", "decode")
    seconds = {
        "x-total-time": total,
        "x-validation-time": timeline.seconds_in("validation"),
        "x-queue-time": timeline.seconds_in("queue"),
        "x-inference-time": inference,
        "x-time-per-token": inference / len(best.tokens),
    }
    counts = {"x-prompt-tokens": len(generation.prompt), "x-generated-tokens": len(best.tokens)}
    counts |= {name: int(1000 * value) for name, value in seconds.items()}
    return {name: str(value) for name, value in counts.items()} | {"x-compute-time": f"{total:.6f}"}


async def _start(engine: Engine, body: GenerateBody, streamed: bool) -> Generation:
    if (body.parameters.truncate or 0) >= (limit := engine.info.max_total_tokens):
        raise InvalidRequestError(
            f"`truncate` must be strictly positive and less than {limit}. Given: {body.parameters.truncate}"
        )
    marker = engine.prompts.processor.inline_marker
    return await engine.start(await asyncio.to_thread(body.to_request, marker, streamed))


async def _events(engine: Engine, body: GenerateBody) -> AsyncGenerator[Json, None]:
    generation = None
    try:
        generation = await _start(engine, body, streamed=True)
        best, *others = generation.choices
        index = 0
        async for token in generation:
            if token.choice != best.index:
                continue
            index += 1
            event: Json = {"index": index, "token": _token(generation, token), "generated_text": None, "details": None}
            if token.top:
                event["top_tokens"] = _top_tokens(generation, token)
            if token.finish:
                event["generated_text"] = _full_text(body, best)
            if token.finish and body.parameters.details:
                event["details"] = _summary(generation, best) | {"input_length": len(generation.prompt)}
                event["details"] |= _other_sequences(body, generation, others)
            yield event
    except RequestError as error:
        note_error(error)
        yield error_reply(error)[1]
    finally:
        if generation:
            generation.end()


def _full_text(body: GenerateBody, choice: Choice) -> str:
    return body.inputs + choice.text if body.parameters.return_full_text else choice.text


def _summary(generation: Generation, choice: Choice) -> Json:
    is_full = len(choice.tokens) == generation.params.max_tokens  # which TGI reports before any other reason
    return {
        "finish_reason": "length" if is_full else _FINISH_REASONS[choice.finish or "length"],
        "generated_tokens": len(choice.tokens),
        "seed": choice.seed if generation.params.is_sampled else None,
    }


def _details(generation: Generation, choice: Choice) -> Json:
    details = _summary(generation, choice) | {"prefill": [], "tokens": [_token(generation, t) for t in choice.tokens]}
    if generation.params.prompt_logprobs:
        scored = zip(generation.prompt.token_ids.tolist(), [None, *generation.prompt_logprobs], strict=True)
        details["prefill"] = [
            {"id": id_, "text": generation.tokenizer.token_text(id_), "logprob": lp} for id_, lp in scored
        ]
    if generation.params.top_logprobs:
        details["top_tokens"] = [_top_tokens(generation, token) for token in choice.tokens]
    return details


def _other_sequences(body: GenerateBody, generation: Generation, others: list[Choice]) -> Json:
    sequences = [{"generated_text": _full_text(body, choice)} | _details(generation, choice) for choice in others]
    return {"best_of_sequences": sequences} if sequences else {}


def _token(generation: Generation, token: Token) -> Json:
    return _any_token(generation, token.id, token.logprob, token.text)


def _top_tokens(generation: Generation, token: Token) -> list[Json]:
    return [_any_token(generation, id_, logprob) for id_, logprob in token.top]


def _any_token(generation: Generation, token_id: int, logprob: float, text: str | None = None) -> Json:
    special = token_id in generation.tokenizer.special_ids
    if special or text is None:
        text = generation.tokenizer.token_text(token_id)
    return {"id": token_id, "text": text, "logprob": logprob, "special": special}
