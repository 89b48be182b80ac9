"""An OTLP receiver on loopback, over gRPC and HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server


def plain(value):
    """Return an OTLP attribute's value as a Python one."""
    content = getattr(value, value.WhichOneof("value"))
    return list(map(plain, content.values)) if value.HasField("array_value") else content


class Collector:
    def __init__(self):
        self.exports = []

    def Export(self, request, context=None):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    def spans(self, trace_id=None):
        """Return the spans of one trace, or of all. Each has its resource's attributes among its own."""
        return [
            SimpleNamespace(
                name=span.name,
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano / 1e9,
                end=span.end_time_unix_nano / 1e9,
                linked_traces={link.trace_id.hex() for link in span.links},
                error=span.status.message,
                attributes={pair.key: plain(pair.value) for pair in [*group.resource.attributes, *span.attributes]},
            )
            for export in self.exports
            for group in export.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        ]


@contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    over_grpc = grpc.server(ThreadPoolExecutor(2))
    add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc_url = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        collector.http_url = f"http://127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            over_http.shutdown()
            over_grpc.stop(None)
