"""TGI's routes that take OpenAI's bodies too."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from trifocal_router.api.openai import routes as openai
from trifocal_router.api.openai.request import ChatBody, CompletionBody
from trifocal_router.api.spec import takes
from trifocal_router.api.tgi import routes as tgi
from trifocal_router.api.tgi.request import CompatibleBody
from trifocal_router.api.transport import engine_of, json_reply, parse_body, read_body, read_bytes

routes = APIRouter(tags=["TGI"])


class _Keys(BaseModel):
    messages: Any = None
    prompt: Any = None
    inputs: Any = None


@routes.post("/invocations", openapi_extra=takes(CompatibleBody, ChatBody, CompletionBody))
async def invocations(request: Request) -> Response:
    """SageMaker's route: `/`, a chat or a completion, as the body's keys say."""
    engine = engine_of(request)
    data = await read_bytes(request, engine.options.payload_limit)
    keys = await parse_body(data, _Keys)
    if keys.inputs is None and (keys.messages or keys.prompt):
        body: ChatBody | CompletionBody = await (
            parse_body(data, ChatBody) if keys.messages else parse_body(data, CompletionBody)
        )
        return await openai.answer(request, body)
    return await tgi.answer_compatibly(request, await parse_body(data, CompatibleBody))


@routes.post("/chat_tokenize", openapi_extra=takes(ChatBody))
async def chat_tokenize(request: Request) -> Response:
    """A chat's text after the template, and its tokens."""
    engine, body = engine_of(request), await read_body(request, ChatBody)
    prompt = body.to_request(engine.checkpoint.generation_config).prompt
    tokens = await tgi.tokens_of(engine, prompt)
    text = engine.prompts.tokenizer.unmasked(await asyncio.to_thread(engine.prompts.text, prompt))
    return await json_reply(lambda: {"tokenize_response": tokens, "templated_text": text})
