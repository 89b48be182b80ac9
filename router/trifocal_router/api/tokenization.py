"""TGI's routes that list a prompt's tokens, without generating."""

import asyncio
from dataclasses import replace

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from trifocal_router.api.fields import Json
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.api.spec import body_spec
from trifocal_router.api.tgi.request import GenerateBody, markdown_prompt
from trifocal_router.api.transport import engine_of, json_reply, read_body
from trifocal_router.engine import Engine
from trifocal_router.request import InputPrompt, RawPrompt
from trifocal_router.text.tokenizer import Tokenizer

routes = APIRouter(tags=["TGI"])


@routes.post("/tokenize", openapi_extra=body_spec(GenerateBody))
async def tokenize(http_request: HttpRequest) -> Response:
    """List the tokens of `inputs`. Offsets count bytes of the text in which images have been expanded."""
    engine = engine_of(http_request)
    body = await read_body(http_request, GenerateBody)
    prompt = await asyncio.to_thread(markdown_prompt, body.inputs, engine.prompts.processor.inline_marker)
    tokens = await _tokens_of(engine, replace(prompt, max_pixels=body.parameters.max_pixels))
    return await json_reply(lambda: tokens)


@routes.post("/chat_tokenize", openapi_extra=body_spec(ChatBody))
async def chat_tokenize(http_request: HttpRequest) -> Response:
    """Return a chat's text after the template, and list its tokens."""
    engine = engine_of(http_request)
    body = await read_body(http_request, ChatBody)
    prompt = body.to_request(engine.checkpoint.generation_config).prompt
    tokens = await _tokens_of(engine, prompt)
    masked_text = await asyncio.to_thread(engine.prompts.text, prompt)
    text = engine.prompts.tokenizer.unmask(masked_text)
    return await json_reply(lambda: {"tokenize_response": tokens, "templated_text": text})


async def _tokens_of(engine: Engine, given: InputPrompt) -> list[Json]:
    prompt = await engine.tokenize(given)
    tokenizer = engine.prompts.tokenizer
    opening_count = len(tokenizer.opening_ids) if isinstance(given, RawPrompt) else 0
    return await asyncio.to_thread(_with_offsets, prompt.token_ids.tolist(), opening_count, tokenizer)


def _with_offsets(token_ids: list[int], opening_count: int, tokenizer: Tokenizer) -> list[Json]:
    """Return each token's text and byte offsets. The first `opening_count` were added, so they cover no text."""
    tokens = []
    start = 0
    for index, token_id in enumerate(token_ids):
        data = tokenizer.token_bytes(token_id) if index >= opening_count else b""
        stop = start + len(data)
        tokens.append({"id": token_id, "text": data.decode(errors="replace"), "start": start, "stop": stop})
        start = stop
    return tokens
