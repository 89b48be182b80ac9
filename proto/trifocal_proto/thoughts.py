"""Follows an answer through its thought. The router splits the answer by this, and the shard bounds the thought."""

from enum import Enum, auto

from trifocal_proto import generate_pb2 as pb


class Part(Enum):
    """What a generated token belongs to."""

    THOUGHT = auto()
    FRAME = auto()  # a tag around a thought, or the gap between a thought and a grammar
    ANSWER = auto()


class Phase(Enum):
    START = auto()  # the answer has no text yet, so a thought may begin. Later, a tag is only text.
    THOUGHT = auto()
    GAP = auto()
    ANSWER = auto()


class ThoughtTracker:
    """Reads one row's generated tokens, in order. Its state depends on nothing else, so a resumed row regains it."""

    def __init__(self, rules: pb.Thinking) -> None:
        self.rules = rules
        self.phase = Phase.THOUGHT if rules.is_open else Phase.START
        self.thought_tokens = 0
        self._gap_tokens = 0

    @property
    def is_budget_spent(self) -> bool:
        return self.rules.HasField("budget") and self.thought_tokens >= self.rules.budget

    def forced_ids(self) -> list[int]:
        """Return the tokens that must come next, if any must."""
        gap_ids = list(self.rules.gap_ids)
        if self.phase is Phase.THOUGHT and self.is_budget_spent:
            return [self.rules.close_id, *gap_ids]
        if self.phase is Phase.GAP:
            return gap_ids[self._gap_tokens :]
        return []

    def add(self, token_id: int) -> Part:
        """Take the next token, and return what it belongs to."""
        if self.phase is Phase.ANSWER:
            return Part.ANSWER
        if self.phase is Phase.START:
            return self._add_at_start(token_id)
        if self.phase is Phase.GAP:
            self._gap_tokens += 1
        elif token_id != self.rules.close_id:
            self.thought_tokens += 1
            return Part.THOUGHT
        self.phase = self._phase_after_thought()
        return Part.FRAME

    def _add_at_start(self, token_id: int) -> Part:
        rules = self.rules
        if token_id == rules.open_id:
            self.phase = Phase.THOUGHT
            return Part.FRAME
        if token_id == rules.close_id and not rules.precedes_grammar:  # a stray one
            return Part.FRAME
        if rules.precedes_grammar or token_id not in rules.blank_ids:
            self.phase = Phase.ANSWER
        return Part.ANSWER

    def _phase_after_thought(self) -> Phase:
        if not self.rules.precedes_grammar:
            return Phase.START
        return Phase.GAP if self._gap_tokens < len(self.rules.gap_ids) else Phase.ANSWER
