"""This rank's part of the traces: a span for each request's time in the shard, and spans for the calls on it."""

import time
from collections.abc import Container
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.context import Context

from trifocal_proto import generate_pb2 as pb
from trifocal_telemetry.tracing import context_of, tracer


@dataclass
class _StepSpan:
    """Consecutive steps of one kind for the same requests. They share a span, or each token would have one."""

    name: str
    request_ids: list[int]
    span: trace.Span
    steps: int = 0
    end_time: int = 0


class ShardTracer:
    """Owns the shard's open spans. With no traced request in the shard, nothing here takes time."""

    def __init__(self) -> None:
        self._request_spans: dict[int, trace.Span] = {}
        self._step_span: _StepSpan | None = None

    def admit(self, message: pb.NewRequest) -> None:
        if message.traceparent:
            span = tracer.start_span("shard", context_of(message.traceparent), trace.SpanKind.SERVER)
            if span.is_recording():
                self._request_spans[message.id] = span

    def note_step(self, name: str, request_ids: list[int], seconds: float) -> None:
        """Count a step in a span that links to all of its requests, and stands in the trace of the last."""
        if not self._request_spans:
            return
        traced = [request_id for request_id in dict.fromkeys(request_ids) if request_id in self._request_spans]
        if not traced:
            return
        current = self._step_span
        if current is None or current.name != name or current.request_ids != traced:
            self._end_step_span()
            links = [trace.Link(self._request_spans[request_id].get_span_context()) for request_id in traced]
            span = tracer.start_span(name, self._context_of(traced[-1]), links=links, start_time=_ago(seconds))
            span.set_attribute("trifocal.batch.requests", len(set(request_ids)))
            current = _StepSpan(name, traced, span)
            self._step_span = current
        current.steps += 1
        current.end_time = time.time_ns()

    def note_reply(self, reply: pb.StepReply) -> None:
        for done in reply.prompts_done:
            if done.request_id in self._request_spans and done.images_encoded:
                context = self._context_of(done.request_id)
                span = tracer.start_span("vision encoding", context, start_time=_ago(done.vision_began_ago))
                span.set_attribute("trifocal.images", done.images_encoded)
                span.end(_ago(done.vision_ended_ago))
        for request_id in reply.suspects:
            if request_id in self._request_spans:
                self._request_spans[request_id].set_status(trace.StatusCode.ERROR, reply.error)

    def end_all_but(self, request_ids: Container[int]) -> None:
        """End the spans of the requests that have left the shard."""
        departed = [request_id for request_id in self._request_spans if request_id not in request_ids]
        if departed:
            self._end_step_span()
        for request_id in departed:
            self._request_spans.pop(request_id).end()

    def _context_of(self, request_id: int) -> Context:
        return trace.set_span_in_context(self._request_spans[request_id])

    def _end_step_span(self) -> None:
        if self._step_span:
            self._step_span.span.set_attribute("trifocal.batch.steps", self._step_span.steps)
            self._step_span.span.end(self._step_span.end_time)
            self._step_span = None


def _ago(seconds: float) -> int:
    return time.time_ns() - int(seconds * 1e9)
