"""What says which tokens a row may generate next: a grammar's matcher, or one that puts a thought before it."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

from trifocal_proto import generate_pb2 as pb
from trifocal_proto.thoughts import Part, Phase, ThoughtTracker

ANY_TOKEN = b""  # as a mask


class ForcedToken(bytes):
    """A mask of one token, which ends a thought even if the request bans it."""


class Matcher(Protocol):
    """The part of llguidance's `LLMatcher` that sampling, beams and drafts use. A mask has a bit for each token."""

    def compute_bitmask(self) -> bytes: ...
    def compute_ff_tokens(self) -> list[int]: ...
    def consume_token(self, sampled_token: int) -> bool: ...
    def try_consume_tokens(self, tokens: list[int]) -> int: ...
    def deep_copy(self) -> "Matcher": ...
    def is_error(self) -> bool: ...
    def get_error(self) -> str: ...


@dataclass
class ThinkingMatcher:
    """Ends a thought at its budget, and keeps the request's grammar, if it has one, for what follows the thought."""

    tracker: ThoughtTracker
    grammar: Matcher | None
    thought_mask: bytes
    mask_size: int  # in bytes

    @classmethod
    def begin(cls, request: pb.NewRequest, grammar: Matcher | None, vocab_size: int) -> "ThinkingMatcher":
        rules = pb.Thinking()
        rules.CopyFrom(request.thinking)  # a part of a message would keep the whole call in memory
        mask_size = 4 * (vocab_size // 32 + 1)  # as llguidance's: whole words, with a bit to spare
        thought_mask = ANY_TOKEN
        if grammar:  # an end inside the thought would leave the grammar unmet
            thought_mask = _all_but(set(request.stop_token_ids) - {rules.close_id}, mask_size)
        return cls(ThoughtTracker(rules), grammar, thought_mask, mask_size)

    def compute_bitmask(self) -> bytes:
        tracker = self.tracker
        if forced_ids := tracker.forced_ids():
            return ForcedToken(_with_token(bytes(self.mask_size), forced_ids[0]))
        if tracker.phase is Phase.THOUGHT:
            return self.thought_mask
        at_start = tracker.phase is Phase.START
        if self.grammar:
            mask = self.grammar.compute_bitmask()
            return _with_token(mask, tracker.rules.open_id, not tracker.is_budget_spent) if at_start else mask
        if at_start and tracker.is_budget_spent:
            return _all_but([tracker.rules.open_id], self.mask_size)
        return ANY_TOKEN

    def compute_ff_tokens(self) -> list[int]:
        if self.grammar and self.tracker.phase is Phase.ANSWER:
            return self.grammar.compute_ff_tokens()
        return self.tracker.forced_ids()

    def consume_token(self, sampled_token: int) -> bool:
        if self.tracker.add(sampled_token) is Part.ANSWER and self.grammar:
            return self.grammar.consume_token(sampled_token)
        return True

    def try_consume_tokens(self, tokens: list[int]) -> int:
        for count, token_id in enumerate(tokens):
            if self.grammar and self.tracker.phase is Phase.ANSWER:
                return count + self.grammar.try_consume_tokens(tokens[count:])
            mask = self.compute_bitmask()
            if mask != ANY_TOKEN and not mask[token_id >> 3] >> (token_id & 7) & 1:
                return count
            self.consume_token(token_id)
        return len(tokens)

    def deep_copy(self) -> "ThinkingMatcher":
        return replace(self, tracker=copy(self.tracker), grammar=self.grammar.deep_copy() if self.grammar else None)

    def is_error(self) -> bool:
        return self.grammar is not None and self.grammar.is_error()

    def get_error(self) -> str:
        return self.grammar.get_error() if self.grammar else ""


def _with_token(mask: bytes, token_id: int, is_allowed: bool = True) -> bytes:
    changed = bytearray(mask)
    bit = 1 << (token_id & 7)
    if is_allowed:
        changed[token_id >> 3] |= bit
    else:
        changed[token_id >> 3] &= ~bit
    return bytes(changed)


def _all_but(token_ids: Iterable[int], mask_size: int) -> bytes:
    mask = bytearray(b"\xff" * mask_size)
    for token_id in token_ids:
        mask[token_id >> 3] &= ~(1 << (token_id & 7))
    return bytes(mask)
