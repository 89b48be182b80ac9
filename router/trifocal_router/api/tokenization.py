"""TGI's routes that list a prompt's tokens, without generating."""

from dataclasses import replace
from functools import partial

import numpy as np
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from trifocal_router.api.exchange import Exchange
from trifocal_router.api.fields import Json
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.api.spec import body_spec
from trifocal_router.api.tgi.request import GenerateBody
from trifocal_router.text.tokenizer import Tokenizer

routes = APIRouter(tags=["TGI"])


@routes.post("/tokenize", openapi_extra=body_spec(GenerateBody))
async def tokenize(http_request: HttpRequest) -> Response:
    """List the tokens of `inputs`. Offsets count bytes of the text in which images have been expanded."""
    exchange = Exchange(http_request)
    body = await exchange.read(GenerateBody)
    return await exchange.unless_disconnected(_list_raw(exchange, body))


@routes.post("/chat_tokenize", openapi_extra=body_spec(ChatBody))
async def chat_tokenize(http_request: HttpRequest) -> Response:
    """Return a chat's text after the template, and list its tokens."""
    exchange = Exchange(http_request)
    body = await exchange.read(ChatBody)
    return await exchange.unless_disconnected(_list_chat(exchange, body))


async def _list_raw(exchange: Exchange, body: GenerateBody) -> Response:
    exchange.engine.models.adapter_number(body.parameters.adapter_id)  # all have the same tokens, if they exist
    prompts = exchange.engine.prompts
    prompt = await exchange.translate(partial(body.to_prompt, prompts.processor.inline_marker, exchange.engine.options))
    token_ids, _ = await exchange.engine.tokenize(prompt, exchange.ticket)
    opening_count = len(prompts.tokenizer.opening_ids)
    return await exchange.reply(len(token_ids), partial(_with_offsets, token_ids, opening_count, prompts.tokenizer))


async def _list_chat(exchange: Exchange, body: ChatBody) -> Response:
    prompts = exchange.engine.prompts
    engine = exchange.engine
    engine.models.adapter_number(body.model)
    request = await exchange.translate(
        partial(body.to_request, engine.checkpoint.generation_config, engine.options.max_images)
    )
    token_ids, paged = await engine.tokenize(replace(request.prompt, keep_last=None), exchange.ticket)
    opening_count = len(prompts.tokenizer.opening_ids) if request.prompt.add_special_tokens else 0

    def build() -> Json:
        return {
            "tokenize_response": _with_offsets(token_ids, opening_count, prompts.tokenizer),
            "templated_text": prompts.tokenizer.unmask(prompts.text(paged)),
        }

    return await exchange.reply(len(token_ids), build)


def _with_offsets(token_ids: np.ndarray, opening_count: int, tokenizer: Tokenizer) -> list[Json]:
    """Return each token's text and byte offsets. The first `opening_count` were added, so they cover no text."""
    tokens = []
    start = 0
    for index, token_id in enumerate(token_ids.tolist()):
        data = tokenizer.token_bytes(token_id) if index >= opening_count else b""
        stop = start + len(data)
        tokens.append({"id": token_id, "text": data.decode(errors="replace"), "start": start, "stop": stop})
        start = stop
    return tokens
