"""Exports spans by OTLP, and carries a trace from one process to another."""

import logging
import os
import threading
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

tracer = trace.get_tracer("trifocal")

_FLUSH_SECONDS = 1.0
_WARNING_INTERVAL_SECONDS = 60.0
_HTTP_PORT = 4318
_HTTP_PATH = "/v1/traces"
_W3C = TraceContextTextMapPropagator()


def start_tracing(endpoint: str | None, service: str | None, **attributes: Any) -> None:
    """Export this process's spans, with `attributes` in their resource.

    It does nothing unless `endpoint` or a standard variable names a collector, or if the program traces already.
    """
    has_collector = bool(endpoint or _otlp_variable("ENDPOINT"))
    is_turned_off = os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    traces_already = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    if not has_collector or is_turned_off or traces_already:
        return
    # Imported here, so that a start without tracing does not wait for them.
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if service:
        attributes["service.name"] = service
    resource = Resource.create(attributes)  # which reads OTEL_SERVICE_NAME
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "trifocal"}))
    # Spans wait in a bounded queue for a thread of their own. Not even an exit waits long for a dead collector.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    trace.set_tracer_provider(provider)

    library_logger = logging.getLogger("opentelemetry")
    library_logger.addHandler(_RateLimitedHandler())
    library_logger.propagate = False


def flush_spans() -> None:
    """Export the spans that are still queued, but wait no longer than `_FLUSH_SECONDS` for the collector."""
    flush = getattr(trace.get_tracer_provider(), "force_flush", None)
    if flush:
        flushing = threading.Thread(target=flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def traceparent_of(span: trace.Span) -> str:
    """Return a span's W3C `traceparent`, or an empty string if it is not being recorded."""
    headers: dict[str, str] = {}
    if span.is_recording():
        _W3C.inject(headers, trace.set_span_in_context(span))
    return headers.get("traceparent", "")


def context_of(traceparent: str) -> Context:
    """Return the context in which a new span becomes a child of the one that `traceparent` names."""
    return _W3C.extract({"traceparent": traceparent})


def _otlp_variable(suffix: str) -> str | None:
    """Return a standard setting of the exporter. The variable for traces wins over the one for all signals."""
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{suffix}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{suffix}")


def _exporter(endpoint: str | None) -> Any:
    """Return an exporter for gRPC or for HTTP. With no `endpoint`, it reads the standard variables itself."""
    if endpoint and "://" not in endpoint:
        endpoint = f"http://{endpoint}"
    protocol = _otlp_variable("PROTOCOL") or _guess_protocol(endpoint or _otlp_variable("ENDPOINT") or "")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    if endpoint:
        endpoint = endpoint.rstrip("/").removesuffix(_HTTP_PATH) + _HTTP_PATH
    return over_http.OTLPSpanExporter(endpoint)


def _guess_protocol(endpoint: str) -> str:
    url = urlsplit(endpoint)
    return "http" if url.netloc.endswith(f":{_HTTP_PORT}") or url.path.endswith(_HTTP_PATH) else "grpc"


class _RateLimitedHandler(logging.Handler):
    """Passes on one warning a minute to the root logger: a dead collector would fill the log with retries."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL_SECONDS
            logging.getLogger().handle(record)
