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
_COMPLAINT_SECONDS = 60.0
_W3C = TraceContextTextMapPropagator()


def start_tracing(endpoint: str | None, service: str | None, **resource: Any) -> None:
    """Does nothing unless `endpoint` or a standard variable names a collector, or if the program traces already."""
    is_wanted = (endpoint or _setting("ENDPOINT")) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
    if not is_wanted or not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return
    # Imported here, so that a start without tracing does not wait for them.
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    described = Resource.create(resource | ({"service.name": service} if service else {}))
    if str(described.attributes["service.name"]).startswith("unknown_service"):
        described = described.merge(Resource({"service.name": "trifocal"}))
    # Spans wait in a bounded queue for a thread of their own. Not even an exit waits long for a dead collector.
    provider = TracerProvider(resource=described, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    trace.set_tracer_provider(provider)
    _hush(logging.getLogger("opentelemetry"))


def flush_spans() -> None:
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        flushing = threading.Thread(target=flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def traceparent_of(span: trace.Span) -> str:
    """Empty unless the span is being recorded."""
    headers: dict[str, str] = {}
    if span.is_recording():
        _W3C.inject(headers, trace.set_span_in_context(span))
    return headers.get("traceparent", "")


def context_of(traceparent: str) -> Context:
    return _W3C.extract({"traceparent": traceparent})


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter(endpoint: str | None) -> Any:
    if endpoint and "://" not in endpoint:
        endpoint = f"http://{endpoint}"
    url = urlsplit(endpoint or _setting("ENDPOINT") or "")
    looks_like_http = url.netloc.endswith(":4318") or url.path.endswith("/v1/traces")
    if (_setting("PROTOCOL") or ("http" if looks_like_http else "grpc")) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(endpoint and endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")


def _hush(library: logging.Logger) -> None:
    """A dead collector would fill the log with retries."""

    class OnceAMinute(logging.Handler):
        quiet_until = 0.0

        def emit(self, record: logging.LogRecord) -> None:
            if time.monotonic() >= self.quiet_until:
                self.quiet_until = time.monotonic() + _COMPLAINT_SECONDS
                logging.getLogger().handle(record)

    library.addHandler(OnceAMinute(logging.WARNING))
    library.propagate = False
