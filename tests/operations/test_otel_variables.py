"""OpenTelemetry's standard variables, as clusters set them."""

import logging
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
from opentelemetry import trace

from tests.support.collector import collecting
from trifocal_telemetry.plugins import drop_missing_plugins
from trifocal_telemetry.tracing import start_tracing

ENDPOINT, TRACES_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


def is_traced(collector, variables, endpoint=None):
    """Return whether a span reaches the collector. `{http}` and `{grpc}` stand for its addresses, with no scheme."""
    hosts = {"http": collector.http_url.removeprefix("http://"), "grpc": collector.grpc_url.removeprefix("http://")}
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": "5"} | {name: text.format(**hosts) for name, text in variables.items()}
    collector.exports.clear()
    with (
        patch.dict(os.environ, variables, clear=True),
        patch.object(trace, "get_tracer_provider", trace.ProxyTracerProvider),
        patch.object(trace, "set_tracer_provider") as set_provider,  # which a process may call only once
        patch.multiple(logging.getLogger("opentelemetry"), handlers=[], propagate=True),
    ):
        start_tracing(endpoint and endpoint.format(**hosts), None)
    if set_provider.called:
        (provider,) = set_provider.call_args.args
        provider.get_tracer("test").start_span("test").end()
        provider.shutdown()
    return bool(collector.spans())


@pytest.mark.parametrize("address", ["http://{http}/v1/traces", "http://{http}/v1/traces/", "{http}/v1/traces"])
def test_an_endpoint_that_has_the_path_does_not_get_it_twice(collector, address):
    assert is_traced(collector, {ENDPOINT: address})
    assert is_traced(collector, {}, endpoint=address)


@pytest.mark.parametrize(
    "variables",
    [
        {ENDPOINT: "http://{http}/", PROTOCOL: "http/protobuf"},
        {ENDPOINT: "{http}", PROTOCOL: "http/protobuf"},
        {ENDPOINT: "http://{grpc}", TRACES_ENDPOINT: "http://{http}/v1/traces"},
        {ENDPOINT: "http://{grpc}", TRACES_ENDPOINT: ""},
        {ENDPOINT: "http://{grpc}", PROTOCOL: "GRPC"},
        {ENDPOINT: "{grpc}", "OTEL_EXPORTER_OTLP_INSECURE": "true"},
    ],
)
def test_the_collector_is_found(collector, variables):
    assert is_traced(collector, variables)


def test_the_variable_for_traces_is_the_whole_url(collector):
    assert not is_traced(collector, {TRACES_ENDPOINT: "http://{http}", PROTOCOL: "http/protobuf"})


@pytest.mark.parametrize("variables", [{"OTEL_TRACES_EXPORTER": "NONE"}, {"OTEL_SDK_DISABLED": "true"}])
def test_tracing_can_be_turned_off(collector, variables):
    assert not is_traced(collector, {ENDPOINT: "http://{grpc}"} | variables)


@pytest.mark.parametrize(
    ("variables", "named", "still_traced"),
    [
        ({"OTEL_TRACES_EXPORTER": "otlp,zipkin"}, "zipkin", True),
        ({ENDPOINT: "http://{http}", PROTOCOL: "http/json"}, "http/json", True),
        ({"OTEL_TRACES_SAMPLER": "xray"}, "xray", True),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "max_queue_size", False),
        ({"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many"}, "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", False),
        ({"OTEL_EXPORTER_OTLP_COMPRESSION": "zstd"}, "zstd", False),
    ],
)
def test_a_value_that_cannot_be_followed_is_named_and_stops_nothing(collector, caplog, variables, named, still_traced):
    assert is_traced(collector, {ENDPOINT: "http://{grpc}"} | variables) == still_traced
    assert named in caplog.text


@pytest.mark.parametrize(
    ("given", "kept", "dropped"),
    [("tracecontext, missing,Baggage,", "tracecontext,baggage", 1), ("missing", None, 1), ("none", "none", 0)],
)
def test_only_the_missing_propagators_are_dropped(given, kept, dropped):
    with patch.dict(os.environ, {"OTEL_PROPAGATORS": given}, clear=True):
        assert len(drop_missing_plugins()) == dropped
        assert os.environ.get("OTEL_PROPAGATORS") == kept


@pytest.mark.parametrize(
    "module", ["trifocal.cli.commands", pytest.param("trifocal_router.api.app", marks=pytest.mark.slow)]
)
def test_a_missing_plugin_does_not_crash_the_import(module):
    source = (
        f"import {module}; from opentelemetry import propagate; from trifocal_telemetry import tracing; "
        "tracing.start_tracing(None, None); print(*sorted(propagate.get_global_textmap().fields))"
    )
    variables = {"OTEL_PROPAGATORS": "tracecontext,missing", "OTEL_PYTHON_TRACER_PROVIDER": "absent"}
    result = subprocess.run([sys.executable, "-c", source], env=os.environ | variables, capture_output=True, text=True)
    assert result.stdout == "traceparent tracestate\n", result.stderr
    assert "OTEL_PROPAGATORS names 'missing'" in result.stderr and "'absent'" in result.stderr
