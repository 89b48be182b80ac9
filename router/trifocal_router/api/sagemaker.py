"""SageMaker's route, which takes the bodies of both dialects, as it does in TGI."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from trifocal_router.api.exchange import Exchange
from trifocal_router.api.fields import PromptKeys
from trifocal_router.api.openai import routes as openai
from trifocal_router.api.openai.request import ChatBody, CompletionBody
from trifocal_router.api.spec import body_spec
from trifocal_router.api.tgi import routes as tgi
from trifocal_router.api.tgi.request import CompatibleBody

routes = APIRouter(tags=["TGI"])


@routes.post("/invocations", openapi_extra=body_spec(CompatibleBody, ChatBody, CompletionBody))
async def invocations(http_request: HttpRequest) -> Response:
    """Answer as `/` does, or as a chat or a completion, according to the body's keys. This is SageMaker's route."""
    exchange = Exchange(http_request)
    body = await _read_any(exchange)
    if isinstance(body, CompatibleBody):
        return await tgi.answer_whole_or_streamed(exchange, body)
    return await openai.answer(exchange, body)


async def _read_any(exchange: Exchange) -> ChatBody | CompletionBody | CompatibleBody:
    raw = await exchange.read_raw()
    body_type = _body_type(await exchange.parse(raw, PromptKeys))
    return await exchange.parse(raw, body_type)


def _body_type(keys: PromptKeys) -> type[ChatBody | CompletionBody | CompatibleBody]:
    if keys.inputs is None and keys.messages:
        return ChatBody
    if keys.inputs is None and keys.prompt:
        return CompletionBody
    return CompatibleBody
