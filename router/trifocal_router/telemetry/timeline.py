"""Where one request's time goes. Its spans, its metrics and the stages in its reply all come from here."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace

from trifocal_proto import generate_pb2 as pb
from trifocal_router.telemetry import metrics
from trifocal_telemetry.tracing import tracer

ARRIVAL: ContextVar[float] = ContextVar("arrival")  # of the HTTP request being handled, by `time.monotonic`


@dataclass(frozen=True)
class Stage:
    name: str
    start: float  # seconds after the request's arrival
    end: float


class Timeline:
    """A request is always in one stage: validation, then queue, prefill and decode, which a preemption repeats."""

    def __init__(self, name: str = "generate", attributes: dict[str, Any] | None = None) -> None:
        self.stages: list[Stage] = []  # those that have ended
        self.first_token: float | None = None
        self._arrival = ARRIVAL.get(time.monotonic())
        self._epoch = time.time() - self.now()
        self.span = tracer.start_span(name, attributes=attributes, start_time=self._nanoseconds(0))
        self._last_tokens: dict[int, float] = {}
        self._begin("validation", 0)

    def now(self) -> float:
        return time.monotonic() - self._arrival

    def seconds_in(self, *names: str) -> float:
        return sum(stage.end - stage.start for stage in self.stages if stage.name in names)

    def enter(self, name: str, cause: str | None = None) -> None:
        self._begin(name, self._end_stage())
        if cause:
            self._stage_span.set_attribute("trifocal.cause", cause)

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """A part of the current stage. May be used on any thread."""
        start, span = self.now(), tracer.start_span(name, trace.set_span_in_context(self._stage_span))
        try:
            yield
        finally:
            self.stages.append(Stage(name, start, self.now()))
            span.end()

    def note_vision(self, done: pb.StepReply.PromptDone) -> None:
        """The ranks send the spans for it themselves."""
        now = self.now()
        self.stages.append(Stage("vision encoding", now - done.vision_began_ago, now - done.vision_ended_ago))
        metrics.VISION.observe(done.vision_began_ago - done.vision_ended_ago)

    def note_token(self, choice: int, is_streamed: bool) -> None:
        now = self.now()
        if self.first_token is None:
            self.first_token = now
            metrics.FIRST_TOKEN.observe(now)
        elif is_streamed and choice in self._last_tokens:
            metrics.TOKEN_GAP.observe(now - self._last_tokens[choice])
        self._last_tokens[choice] = now

    def close(self) -> None:
        self.span.end(self._nanoseconds(self._end_stage()))
        self.stages.sort(key=lambda stage: stage.start)

    def _begin(self, name: str, start: float) -> None:
        self._stage, self._stage_start = name, start
        under = trace.set_span_in_context(self.span)
        self._stage_span = tracer.start_span(name, under, start_time=self._nanoseconds(start))

    def _end_stage(self) -> float:
        self.stages.append(Stage(self._stage, self._stage_start, now := self.now()))
        self._stage_span.end(self._nanoseconds(now))
        return now

    def _nanoseconds(self, seconds: float) -> int:
        return int((self._epoch + seconds) * 1e9)
