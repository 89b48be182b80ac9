"""Takes the thought out of an answer's text."""

from typing import NamedTuple

from trifocal_proto import generate_pb2 as pb
from trifocal_proto.thoughts import Part, Phase, ThoughtTracker
from trifocal_router.text.stream import TextStream

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"


class Thinking(NamedTuple):
    """How a request's answers may begin with a thought."""

    rules: pb.Thinking
    is_split: bool  # from the answer's text, as in a chat. A raw prompt's text stays whole.
    is_past: bool = False  # the answer goes on from a text, so a tag is only text

    @property
    def restricts_tokens(self) -> bool:
        """Whether the shard needs the rules."""
        return self.rules.HasField("budget") or self.rules.precedes_grammar


class SplitToken(NamedTuple):
    part: Part
    reasoning: str
    answer_bytes: bytes


class ThoughtSplitter:
    """Reads one choice's tokens, in order. The tags, and the line breaks beside them, go to neither side."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._tracker = ThoughtTracker(thinking.rules)
        if thinking.is_past:
            self._tracker.phase = Phase.ANSWER
        self._stream = TextStream(stops=(), keep_stop_text=False)
        self._has_reasoning = False
        self._held_breaks = ""  # that end the thought so far
        self._follows_tag = False  # with only line breaks since

    def add(self, token_id: int, data: bytes) -> SplitToken:
        rules = self._thinking.rules
        part = self._tracker.add(token_id)
        if not self._thinking.is_split:
            return SplitToken(part, "", data)
        if part is Part.THOUGHT:
            return SplitToken(part, "" if token_id == rules.open_id else self._reasoning(data), b"")
        if part is Part.FRAME:
            self._follows_tag = not rules.precedes_grammar  # whose line breaks are the answer's own
            return SplitToken(part, "", b"")
        if self._follows_tag:
            data = data.lstrip(b"\n")
            self._follows_tag = not data
        return SplitToken(part, "", data)

    def _reasoning(self, data: bytes) -> str:
        text = self._held_breaks + self._stream.add(data)
        if not self._has_reasoning:
            text = text.lstrip("\n")
            self._has_reasoning = bool(text)
        reasoning = text.rstrip("\n")
        self._held_breaks = text[len(reasoning) :]
        return reasoning
