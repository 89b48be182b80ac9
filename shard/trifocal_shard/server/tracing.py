"""This rank's part of the traces: a span for each request's stay, and spans for the calls that work on it."""

import time
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.context import Context

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.scheduling.scheduler import Roster
from trifocal_telemetry.tracing import context_of, tracer


@dataclass
class _Run:
    """Steps of one kind for the same requests, one after another. They share a span, or each token would have one."""

    name: str
    request_ids: list[int]
    span: trace.Span
    steps: int = 0
    ended: int = 0


class Spans:
    """With no traced request in the shard, nothing here takes time."""

    def __init__(self) -> None:
        self._stays: dict[int, trace.Span] = {}
        self._run: _Run | None = None

    def admit(self, message: pb.NewRequest) -> None:
        if message.traceparent:
            stay = tracer.start_span("shard", context_of(message.traceparent), trace.SpanKind.SERVER)
            if stay.is_recording():
                self._stays[message.id] = stay

    def note_step(self, name: str, request_ids: list[int], seconds: float) -> None:
        """The span links to all of the requests, and stands in the trace of the last."""
        traced = [id_ for id_ in dict.fromkeys(request_ids) if id_ in self._stays] if self._stays else []
        if not traced:
            return
        if not self._run or (self._run.name, self._run.request_ids) != (name, traced):
            self._end_run()
            links = [trace.Link(self._stays[id_].get_span_context()) for id_ in traced]
            span = tracer.start_span(name, self._under(traced[-1]), links=links, start_time=_ago(seconds))
            span.set_attribute("trifocal.batch.requests", len(set(request_ids)))
            self._run = _Run(name, traced, span)
        self._run.steps += 1
        self._run.ended = time.time_ns()

    def note_reply(self, reply: pb.StepReply) -> None:
        for done in reply.prompts_done:
            if done.request_id in self._stays and done.images_encoded:
                under, began = self._under(done.request_id), _ago(done.vision_began_ago)
                span = tracer.start_span("vision encoding", under, start_time=began)
                span.set_attribute("trifocal.images", done.images_encoded)
                span.end(_ago(done.vision_ended_ago))
        for request_id in reply.suspects:
            if stay := self._stays.get(request_id):
                stay.set_status(trace.StatusCode.ERROR, reply.error)

    def end_departed(self, roster: Roster) -> None:
        if departed := [id_ for id_ in self._stays if id_ not in roster.requests]:
            self._end_run()
            for request_id in departed:
                self._stays.pop(request_id).end()

    def _under(self, request_id: int) -> Context:
        return trace.set_span_in_context(self._stays[request_id])

    def _end_run(self) -> None:
        if self._run:
            self._run.span.set_attribute("trifocal.batch.steps", self._run.steps)
            self._run.span.end(self._run.ended)
            self._run = None


def _ago(seconds: float) -> int:
    return time.time_ns() - int(seconds * 1e9)
