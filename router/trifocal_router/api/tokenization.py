"""The routes that turn a prompt into tokens and back, without generating: TGI's, and vLLM's."""

from dataclasses import replace
from functools import partial

import numpy as np
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import NonNegativeInt

from trifocal_router.api.exchange import Exchange
from trifocal_router.api.fields import CallerFields, Items, Json, PromptKeys
from trifocal_router.api.openai.request import ChatBody, CompletionBody
from trifocal_router.api.spec import body_spec
from trifocal_router.api.tgi.request import GenerateBody
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.pipeline import TokenizedPrompt
from trifocal_router.request import Request
from trifocal_router.text.tokenizer import Tokenizer

routes = APIRouter(tags=["Tokens"])

HAS_VLLM_FORM = "trifocal.has_vllm_form"  # in the scope, once the body of `/tokenize` is known to be vLLM's
_MAX_DETOKENIZED_BYTES = 4 << 20  # a short id may stand for hundreds, and writing one string holds the GIL


class TokenizeChatBody(ChatBody):
    return_token_strs: bool | None = None


class TokenizePromptBody(CompletionBody):
    prompt: str
    return_token_strs: bool | None = None


class DetokenizeBody(CallerFields):
    model: str | None = None
    tokens: Items[NonNegativeInt]


@routes.post("/tokenize", openapi_extra=body_spec(GenerateBody, TokenizePromptBody, TokenizeChatBody))
async def tokenize(http_request: HttpRequest) -> Response:
    """List the tokens of `inputs` as TGI does, or those of `prompt` or `messages` as vLLM does.

    TGI's offsets count bytes of the text in which images have been expanded.
    """
    exchange = Exchange(http_request)
    body = await _read_any(exchange, http_request)
    if isinstance(body, GenerateBody):
        return await exchange.unless_disconnected(_list_raw(exchange, body))
    return await exchange.unless_disconnected(_list_ids(exchange, body))


@routes.post("/chat_tokenize", openapi_extra=body_spec(ChatBody))
async def chat_tokenize(http_request: HttpRequest) -> Response:
    """Return a chat's text after the template, and list its tokens."""
    exchange = Exchange(http_request)
    body = await exchange.read(ChatBody)
    return await exchange.unless_disconnected(_list_chat(exchange, body))


@routes.post("/detokenize", openapi_extra=body_spec(DetokenizeBody))
async def detokenize(http_request: HttpRequest) -> Response:
    """Return the text of `tokens`, with its control tokens, as vLLM does."""
    exchange = Exchange(http_request)
    body = await exchange.read(DetokenizeBody)
    engine = exchange.engine
    engine.models.adapter_number(body.model)

    def build() -> Json:
        return {"prompt": _text_of(body.tokens, engine.prompts.tokenizer, engine.info.vocab_size)}

    return await exchange.unless_disconnected(exchange.reply(len(body.tokens), build))


async def _read_any(
    exchange: Exchange, http_request: HttpRequest
) -> GenerateBody | TokenizePromptBody | TokenizeChatBody:
    """Read a body in the form that its keys show. One with none of those keys is TGI's to refuse."""
    raw = await exchange.read_raw()
    keys = await exchange.parse(raw, PromptKeys)
    has_prompt = keys.prompt is not None
    has_messages = keys.messages is not None
    is_vllms = keys.inputs is None and (has_prompt or has_messages)
    del keys  # which is as large as the body
    if not is_vllms:
        return await exchange.parse(raw, GenerateBody)
    http_request.scope[HAS_VLLM_FORM] = True
    if has_prompt and has_messages:
        raise InvalidRequestError("`prompt` and `messages` cannot be combined; give one of them")
    if has_prompt:
        return await exchange.parse(raw, TokenizePromptBody)
    return await exchange.parse(raw, TokenizeChatBody)


async def _list_raw(exchange: Exchange, body: GenerateBody) -> Response:
    exchange.engine.models.adapter_number(body.parameters.adapter_id)  # all have the same tokens, if they exist
    prompts = exchange.engine.prompts
    prompt = await exchange.translate(partial(body.to_prompt, prompts.processor.inline_marker, exchange.engine.options))
    token_ids, _ = await exchange.engine.tokenize(prompt, exchange.ticket)
    opening_count = len(prompts.tokenizer.opening_ids)
    return await exchange.reply(len(token_ids), partial(_with_offsets, token_ids, opening_count, prompts.tokenizer))


async def _list_chat(exchange: Exchange, body: ChatBody) -> Response:
    prompts = exchange.engine.prompts
    token_ids, paged = await _whole_prompt(exchange, body)
    opening_count = len(prompts.tokenizer.opening_ids) if paged.add_special_tokens else 0

    def build() -> Json:
        return {
            "tokenize_response": _with_offsets(token_ids, opening_count, prompts.tokenizer),
            "templated_text": prompts.tokenizer.unmask(prompts.text(paged)),
        }

    return await exchange.reply(len(token_ids), build)


async def _list_ids(exchange: Exchange, body: TokenizePromptBody | TokenizeChatBody) -> Response:
    engine = exchange.engine
    tokenizer = engine.prompts.tokenizer
    if isinstance(body, TokenizePromptBody) and not body.prompt:  # which intake refuses, as it cannot be continued
        engine.models.adapter_number(body.model)
        token_ids = np.array([] if body.add_special_tokens is False else tokenizer.opening_ids, np.int32)
    else:
        token_ids, _ = await _whole_prompt(exchange, body)

    def build() -> Json:
        tokens = token_ids.tolist()
        spellings = list(map(tokenizer.spelling, tokens)) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": engine.info.max_total_tokens,
            "tokens": tokens,
            "token_strs": spellings,
        }

    return await exchange.reply(len(token_ids), build)


async def _whole_prompt(exchange: Exchange, body: ChatBody | TokenizePromptBody) -> TokenizedPrompt:
    """Return the tokens that the body's prompt has as a chat or a completion, before any truncation."""
    engine = exchange.engine
    engine.models.adapter_number(body.model)
    generation_config = engine.checkpoint.generation_config

    def translate() -> Request:
        if isinstance(body, ChatBody):
            return body.to_request(generation_config, engine.options.max_images)
        (request,) = body.to_requests(generation_config, engine.prompts.processor.inline_marker, engine.options)
        return request

    request = await exchange.translate(translate)
    return await engine.tokenize(replace(request.prompt, keep_last=None), exchange.ticket)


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


def _text_of(token_ids: list[int], tokenizer: Tokenizer, vocab_size: int) -> str:
    largest = max(token_ids, default=0)
    if largest >= vocab_size:
        raise InvalidRequestError(f"`tokens` has the id {largest!s:.40}, and the model's ids are below {vocab_size}")
    size = sum(len(tokenizer.token_bytes(token_id)) for token_id in token_ids)
    if size > _MAX_DETOKENIZED_BYTES:
        raise InvalidRequestError(
            f"`tokens` stand for {size} bytes of text, and the limit is {_MAX_DETOKENIZED_BYTES}; send them in parts"
        )
    return tokenizer.decode(token_ids)
