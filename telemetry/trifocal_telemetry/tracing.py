"""Exports spans by OTLP, and carries a trace from one process to another."""

import logging
import os
import threading
import time
from typing import Any
from urllib.parse import SplitResult, urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trifocal_telemetry import PLUGIN_WARNINGS

logger = logging.getLogger(__name__)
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
    for warning in PLUGIN_WARNINGS:
        logger.warning(warning)
    has_collector = bool(endpoint or _otlp_variable("ENDPOINT"))
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    traces_already = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    if "none" in exporters or traces_already:
        return
    for exporter in exporters:
        if exporter != "otlp":
            logger.warning("OTEL_TRACES_EXPORTER names %r, which is ignored: spans go only by OTLP", exporter)
    if not has_collector:
        return
    try:
        provider = _provider(endpoint, service, attributes)
    except Exception as error:  # the library has no one type for a bad variable
        logger.error("Tracing is off, since an OTEL_* variable or the endpoint is wrong: %r", error)
        return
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


def _provider(endpoint: str | None, service: str | None, attributes: dict[str, Any]) -> trace.TracerProvider:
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
    return provider


def _exporter(endpoint: str | None) -> Any:
    """Return an exporter for gRPC or for HTTP, to `endpoint` or else to that of the standard variables."""
    address = (endpoint or _otlp_variable("ENDPOINT") or "").strip()
    url = urlsplit(address if "://" in address else f"http://{address}")
    if _uses_grpc(url):
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # A variable's address with no scheme means TLS, unless OTEL_EXPORTER_OTLP_INSECURE is set.
        return over_grpc.OTLPSpanExporter(url.geturl() if endpoint else address)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    is_whole_url = not endpoint and os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not is_whole_url:
        url = url._replace(path=url.path.rstrip("/").removesuffix(_HTTP_PATH) + _HTTP_PATH)
    return over_http.OTLPSpanExporter(url.geturl())


def _uses_grpc(url: SplitResult) -> bool:
    protocol = (_otlp_variable("PROTOCOL") or "").strip().lower()
    if not protocol:
        return not (url.netloc.endswith(f":{_HTTP_PORT}") or url.path.rstrip("/").endswith(_HTTP_PATH))
    if protocol not in ("grpc", "http/protobuf"):
        logger.warning("The OTLP protocol %r is not supported, so spans go by http/protobuf", protocol)
    return protocol == "grpc"


class _RateLimitedHandler(logging.Handler):
    """Passes on one warning a minute to the root logger: a dead collector would fill the log with retries."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL_SECONDS
            logging.getLogger().handle(record)
