"""The HTTP application. It answers 503 until `app.state.engine` is set."""

import hmac
from importlib import metadata
from types import ModuleType

from fastapi import Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from trifocal_router.api import metrics, monitoring, origins, playground, sagemaker, spec, tokenization
from trifocal_router.api.exchange import KEY_NUMBER, CleanupMiddleware
from trifocal_router.api.openai import errors as openai_errors
from trifocal_router.api.openai import routes as openai
from trifocal_router.api.request_ids import RequestIdMiddleware
from trifocal_router.api.tgi import errors as tgi_errors
from trifocal_router.api.tgi import routes as tgi
from trifocal_router.api.transport import SERVER_SEND
from trifocal_router.errors import NoRouteError, RequestError, UnauthorizedError, WrongMethodError, internal_error
from trifocal_router.options import Options

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}
_VLLM_PATHS = "/detokenize", "/version"  # whose errors have OpenAI's shape


class _App(FastAPI):
    """An application with request ids and CORS outermost. `add_middleware` would put them inside what sends 500s."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVER_SEND] = send
        await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        return RequestIdMiddleware(origins.with_cors(super().build_middleware_stack(), self.state.allowed_origins))


def create_app(options: Options) -> FastAPI:
    async def require_key(http_request: HttpRequest) -> None:
        if http_request.method == "POST":
            number = _key_number(http_request, options.api_keys)
            if len(options.api_keys) > 1:
                http_request.scope[KEY_NUMBER] = number

    dependencies = [Depends(_require_allowed_origin)]
    if options.api_key:
        dependencies.append(Depends(require_key))
    app = _App(
        title="Trifocal",
        version=metadata.version("trifocal"),
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        dependencies=dependencies,
        # Our middleware makes the span. FastAPI's telemetry would record error messages, which may quote a request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={
            RequestError: _handle_request_error,
            HTTPException: _handle_unknown_route,
            ClientDisconnect: _handle_disconnect,
            Exception: _handle_unexpected_error,
        },
    )
    app.state.engine = None
    app.state.allowed_origins = origins.parse_origins(options.cors_allow_origin)
    app.add_middleware(CleanupMiddleware)
    app.add_middleware(monitoring.MonitoringMiddleware)
    for module in openai, tgi, tokenization, sagemaker, metrics:
        app.include_router(module.routes)
    app.include_router(playground.routes, include_in_schema=False)
    spec.add_body_schemas(app, has_key=bool(options.api_key))
    return app


def dialect_of(path: str) -> ModuleType:
    """Return the module whose `error_reply` words an error in the dialect of a path."""
    return openai_errors if path.startswith(openai.routes.prefix) or path in _VLLM_PATHS else tgi_errors


def error_response(path: str, error: RequestError) -> Response:
    return _response_in(dialect_of(path), error)


def _response_in(dialect: ModuleType, error: RequestError) -> Response:
    reply = dialect.error_reply(error)
    return JSONResponse(reply.body, reply.status, _ERROR_HEADERS.get(reply.status))


async def _require_allowed_origin(http_request: HttpRequest) -> None:
    if http_request.method == "POST":
        origins.check_origin(http_request.headers, http_request.app.state.allowed_origins)


def _key_number(http_request: HttpRequest, api_keys: tuple[str, ...]) -> int:
    """Return which of the keys a request has, or refuse it."""
    scheme, _, given = http_request.headers.get("authorization", "").partition(" ")
    matches = [hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in api_keys]
    if scheme.lower() != "bearer" or not any(matches):
        raise UnauthorizedError("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
    return matches.index(True)


async def _handle_request_error(http_request: HttpRequest, error: RequestError) -> Response:
    monitoring.note_error(error)
    if tokenization.HAS_VLLM_FORM in http_request.scope:
        return _response_in(openai_errors, error)
    return error_response(http_request.scope["path"], error)


async def _handle_unknown_route(http_request: HttpRequest, error: HTTPException) -> Response:
    error_type = WrongMethodError if error.status_code == 405 else NoRouteError
    message = f"there is no such {http_request.method} route; /docs lists the routes"
    response = await _handle_request_error(http_request, error_type(message))
    response.headers.update(error.headers or {})
    return response


async def _handle_disconnect(http_request: HttpRequest, error: ClientDisconnect) -> Response:
    return Response(status_code=499)  # which nobody is left to read


async def _handle_unexpected_error(http_request: HttpRequest, error: Exception) -> Response:
    return await _handle_request_error(http_request, internal_error(error))
