"""The HTTP application. It answers 503 until `app.state.engine` is set."""

from types import ModuleType

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from trifocal_router.api import monitoring, openai, playground, tgi
from trifocal_router.errors import RequestError


def dialect_of(path: str) -> ModuleType:
    return openai if path.startswith(openai.routes.prefix) else tgi


def create_app() -> FastAPI:
    # `Monitored` makes the span. FastAPI's own telemetry would record error messages, which may quote a request.
    app = FastAPI(title="Trifocal", openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.state.engine = None
    app.add_middleware(monitoring.Monitored)
    for module in tgi, openai, monitoring, playground:
        app.include_router(module.routes)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        monitoring.note_error(error)
        status, body = dialect_of(request.url.path).error_reply(error)
        return JSONResponse(body, status)

    @app.exception_handler(ClientDisconnect)
    async def drop(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)  # which nobody is left to read

    return app
