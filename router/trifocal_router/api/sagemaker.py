"""SageMaker's route, which takes the bodies of both dialects, as it does in TGI."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import BaseModel

from trifocal_router.api.openai import routes as openai
from trifocal_router.api.openai.request import ChatBody, CompletionBody
from trifocal_router.api.spec import body_spec
from trifocal_router.api.tgi import routes as tgi
from trifocal_router.api.tgi.request import CompatibleBody
from trifocal_router.api.transport import engine_of, parse_body, read_bytes

routes = APIRouter(tags=["TGI"])


class _PromptKeys(BaseModel):
    """The keys that tell which kind of body this is."""

    messages: Any = None
    prompt: Any = None
    inputs: Any = None


@routes.post("/invocations", openapi_extra=body_spec(CompatibleBody, ChatBody, CompletionBody))
async def invocations(http_request: HttpRequest) -> Response:
    """Answer as `/` does, or as a chat or a completion, according to the body's keys. This is SageMaker's route."""
    data = await read_bytes(http_request, engine_of(http_request).options.payload_limit)
    keys = await parse_body(data, _PromptKeys)
    if keys.inputs is None and keys.messages:
        return await openai.answer(http_request, await parse_body(data, ChatBody))
    if keys.inputs is None and keys.prompt:
        return await openai.answer(http_request, await parse_body(data, CompletionBody))
    return await tgi.answer_whole_or_streamed(http_request, await parse_body(data, CompatibleBody))
