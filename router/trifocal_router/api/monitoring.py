"""The span around each HTTP request, and `/metrics`."""

import asyncio
import time
from contextvars import ContextVar

from fastapi import APIRouter, Request, Response
from opentelemetry import propagate, trace
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trifocal_router.api.transport import engine_of
from trifocal_router.errors import RequestError, internal_error
from trifocal_router.telemetry import metrics, outcome
from trifocal_router.telemetry.timeline import ARRIVAL
from trifocal_telemetry.tracing import tracer

routes = APIRouter()

_ERRORS: ContextVar[list[RequestError]] = ContextVar("errors")  # that the request being handled was sent


@routes.get("/metrics", response_class=Response)
async def scrape(request: Request) -> Response:
    await engine_of(request).update_gauges()
    return Response(await asyncio.to_thread(generate_latest, metrics.REGISTRY), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def note_error(error: RequestError) -> None:
    """Call this when a request is sent an error."""
    if (errors := _ERRORS.get(None)) is not None:
        errors.append(error)


class Monitored:
    """Middleware that gives each POST a span, and counts it as exactly one success or failure."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        status, is_whole = 0, False

        async def send_noting(message: Message) -> None:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        errors: list[RequestError] = []
        _ERRORS.set(errors)
        ARRIVAL.set(time.monotonic())
        metrics.REQUESTS.inc()
        caller = propagate.extract(
            {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        )
        with tracer.start_as_current_span("POST", caller, trace.SpanKind.SERVER, record_exception=False) as span:
            try:
                await self._app(scope, receive, send_noting)
            except Exception as error:
                errors.append(internal_error(error))
                status = status or 500  # which the application's outermost handler sends
                raise
            finally:
                span.set_attributes({"http.request.method": "POST", "http.response.status_code": status})
                if route := scope.get("route"):  # and not the path, which is the client's text
                    span.update_name(f"POST {route.path}")
                    span.set_attribute("http.route", route.path)
                if is_whole and status == 200 and not errors:
                    metrics.SUCCESSES.inc()
                else:
                    _note_failure(span, errors[0] if errors else None)


def _note_failure(span: trace.Span, error: RequestError | None) -> None:
    metrics.FAILURES[kind := metrics.failure_kind(error)].inc()
    outcome.mark(span, error)
    if error:
        outcome.logger.info("Sent an error", extra={"fields": {"kind": kind}})
