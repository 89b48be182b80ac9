"""OpenAI's routes."""

import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from trifocal_router.api.monitoring import note_error
from trifocal_router.api.openai_request import ChatBody
from trifocal_router.api.transport import BodyTooLargeError, EventStream, engine_of, read_body, unless_disconnected
from trifocal_router.errors import InvalidRequestError, OverloadedError, RequestError, TooLongError, UnavailableError
from trifocal_router.generation import Choice, Generation, Token, plain_finish

routes = APIRouter(prefix="/v1")
Json = dict[str, Any]

_ERRORS: list[tuple[type[RequestError], int, str, str | None]] = [
    (TooLongError, 400, "invalid_request_error", "context_length_exceeded"),
    (BodyTooLargeError, 413, "invalid_request_error", None),
    (InvalidRequestError, 400, "invalid_request_error", None),
    (OverloadedError, 429, "rate_limit_error", None),
    (UnavailableError, 503, "server_error", None),
    (RequestError, 500, "server_error", None),
]


def error_reply(error: RequestError) -> tuple[int, Json]:
    _, status, kind, code = next(entry for entry in _ERRORS if isinstance(error, entry[0]))
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


@routes.get("/models")
async def models(request: Request) -> Json:
    model_id = engine_of(request).model_id
    return {"object": "list", "data": [{"id": model_id, "object": "model", "created": 0, "owned_by": model_id}]}


@routes.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    engine = engine_of(request)
    engine.check_room()
    body = await read_body(request, ChatBody)
    translated = body.to_request(engine.checkpoint.generation_config)
    generation = await unless_disconnected(request.receive, engine.start(translated))
    if body.stream:
        return EventStream(_chunks(body, generation, engine.model_id), on_close=generation.end)
    try:
        choices = await unless_disconnected(request.receive, generation.result())
    finally:
        generation.end()
    return JSONResponse(_completion(body, generation, choices, engine.model_id))


def _completion(body: ChatBody, generation: Generation, choices: list[Choice], model_id: str) -> Json:
    shown = [
        {"index": index, "message": {"role": "assistant", "content": choice.text}}
        | _about(body, generation, choice.tokens)
        for index, choice in enumerate(choices[: generation.params.n])
    ]
    reply = _header("chat.completion", model_id) | {"choices": shown} | _costs(body, generation)
    return reply | _about_prompt(body, generation)


async def _chunks(body: ChatBody, generation: Generation, model_id: str) -> AsyncGenerator[Json | str, None]:
    header = _header("chat.completion.chunk", model_id)
    begun: set[int] = set()
    try:
        async for token in generation:
            delta = {"content": token.text} if token.choice in begun else {"role": "assistant", "content": token.text}
            chunk = header | {"choices": [{"index": token.choice, "delta": delta} | _about(body, generation, [token])]}
            yield chunk if begun else chunk | _about_prompt(body, generation)
            begun.add(token.choice)
        if body.stream_options and body.stream_options.include_usage:
            yield header | {"choices": []} | _costs(body, generation)
    except RequestError as error:
        note_error(error)
        yield error_reply(error)[1]
    yield "[DONE]"


def _header(kind: str, model_id: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model_id}


def _about(body: ChatBody, generation: Generation, tokens: list[Token]) -> Json:
    """The fields that a whole choice and a streamed piece of one share."""

    def scored(token_id: int, logprob: float) -> Json:
        data = generation.tokenizer.token_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    fields: Json = {"finish_reason": plain_finish(tokens[-1].finish), "logprobs": None}
    if body.logprobs:
        content = [scored(t.id, t.logprob) | {"top_logprobs": [scored(*other) for other in t.top]} for t in tokens]
        fields["logprobs"] = {"content": content}
    if body.return_token_ids:
        fields["token_ids"] = [token.id for token in tokens]
    return fields


def _about_prompt(body: ChatBody, generation: Generation) -> Json:
    fields: Json = {}
    ids = generation.prompt.token_ids.tolist()
    if body.return_token_ids:
        fields["prompt_token_ids"] = ids
    if generation.params.prompt_logprobs:
        fields["prompt_logprobs"] = [None] + [
            {id_: {"logprob": logprob, "decoded_token": generation.tokenizer.token_text(id_)}}
            for id_, logprob in zip(ids[1:], generation.prompt_logprobs, strict=True)
        ]
    return fields


def _costs(body: ChatBody, generation: Generation) -> Json:
    prompt, generated = len(generation.prompt), generation.generated_tokens
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
    return {"usage": usage} | ({"stages": list(map(asdict, generation.timeline.stages))} if body.return_stages else {})
