"""Gives each POST its span, and counts its outcome."""

import time
from contextvars import ContextVar
from dataclasses import dataclass

from opentelemetry import propagate, trace
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trifocal_router.errors import RequestError, internal_error
from trifocal_router.telemetry import metrics, outcome
from trifocal_router.telemetry.timeline import ARRIVAL, REQUEST_ID
from trifocal_telemetry.tracing import tracer


@dataclass
class _ResponseState:
    """What has been sent so far in answer to one HTTP request."""

    status: int = 0
    is_complete: bool = False
    first_error: RequestError | None = None  # a stream that ends in an error has the status 200 all the same


_RESPONSE: ContextVar[_ResponseState] = ContextVar("response")  # to the HTTP request being handled


def note_error(error: RequestError) -> None:
    """Record that the HTTP request being handled is sent this error, so that it counts as a failure."""
    response = _RESPONSE.get(None)
    if response and response.first_error is None:
        response.first_error = error


class MonitoringMiddleware:
    """Gives each POST a span, and counts it as exactly one success or failure."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        response = _ResponseState()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                response.status = message["status"]
            else:
                response.is_complete = not message.get("more_body")
            await send(message)

        _RESPONSE.set(response)
        ARRIVAL.set(time.monotonic())
        metrics.REQUESTS.inc()
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        caller = propagate.extract(headers)
        with tracer.start_as_current_span("POST", caller, trace.SpanKind.SERVER, record_exception=False) as span:
            try:
                await self._app(scope, receive, send_and_note)
            except Exception as error:
                note_error(internal_error(error))
                response.status = response.status or 500  # which the application's outermost handler sends
                raise
            finally:
                _record_response(span, scope, response)


def _record_response(span: trace.Span, scope: Scope, response: _ResponseState) -> None:
    span.set_attributes({"http.request.method": "POST", "http.response.status_code": response.status})
    request_id = REQUEST_ID.get() or ""
    span.set_attribute(outcome.REQUEST_ID_ATTRIBUTE, request_id)
    route = scope.get("route")  # and not the path, which is the client's text
    if route:
        span.update_name(f"POST {route.path}")
        span.set_attribute("http.route", route.path)
    if response.status:
        metrics.HTTP_REQUESTS.labels("POST", route.path if route else "none", f"{response.status // 100}xx").inc()

    error = response.first_error
    if response.is_complete and response.status == 200 and error is None:
        metrics.SUCCESSES.inc()
        return
    kind = metrics.failure_kind(error)
    metrics.FAILURES[kind].inc()
    outcome.mark_failed(span, error)
    if error:
        outcome.logger.info("Sent an error", extra={"fields": {"kind": kind, "request_id": request_id}})
