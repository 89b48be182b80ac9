"""The HTTP application. It answers 503 until `app.state.engine` is set."""

import hmac
from importlib import metadata
from types import ModuleType

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trifocal_router.api import compatible, monitoring, playground, spec
from trifocal_router.api.openai import routes as openai
from trifocal_router.api.tgi import routes as tgi
from trifocal_router.errors import NoRouteError, RequestError, UnauthorizedError, WrongMethodError, internal_error
from trifocal_router.options import Options


def dialect_of(path: str) -> ModuleType:
    return openai if path.startswith(openai.routes.prefix) else tgi


def create_app(options: Options) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode("latin-1"), str(options.api_key).encode())
        if request.method == "POST" and not (scheme.lower() == "bearer" and is_right):
            raise UnauthorizedError("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")

    app = FastAPI(
        title="Trifocal",
        version=metadata.version("trifocal"),
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        dependencies=[Depends(check_key)] if options.api_key else [],
        # `Monitored` makes the span. FastAPI's own telemetry would record error messages, which may quote a request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.engine = None
    app.add_middleware(monitoring.Monitored)
    if options.cors_allow_origin:
        origins = [origin.strip().rstrip("/") for origin in options.cors_allow_origin.split(",")]
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], expose_headers=["*"])
    for module in openai, tgi, compatible, monitoring:
        app.include_router(module.routes)
    app.include_router(playground.routes, include_in_schema=False)
    spec.complete(app, has_key=bool(options.api_key))

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        monitoring.note_error(error)
        status, body = dialect_of(request.scope["path"]).error_reply(error)
        return JSONResponse(body, status, {"www-authenticate": "Bearer"} if status == 401 else None)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        kind = WrongMethodError if error.status_code == 405 else NoRouteError
        response = await refuse(request, kind(f"there is no such {request.method} route; /docs lists the routes"))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def apologize(request: Request, error: Exception) -> Response:
        return await refuse(request, internal_error(error))

    @app.exception_handler(ClientDisconnect)
    async def drop(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)  # which nobody is left to read

    return app
