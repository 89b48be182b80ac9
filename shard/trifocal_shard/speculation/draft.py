"""What is guessed of a row's next tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from trifocal_proto import generate_pb2 as pb

Source: TypeAlias = pb.DraftSource.ValueType


class Guess(NamedTuple):
    token_id: int
    chance: float  # that it is right, if the tokens before it are
    source: Source


@dataclass
class Draft:
    """The guesses that a row brings to a step, after its newest token."""

    token_ids: list[int] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)  # under a grammar: the tokens that it allows after each

    def __len__(self) -> int:
        return len(self.token_ids)

    def head(self, length: int) -> "Draft":
        return Draft(self.token_ids[:length], self.sources[:length], self.masks[:length])


class KeptDraft(NamedTuple):
    """The drafted tokens that a row has kept, and that its recurrent state has yet to take in."""

    state: int
    tokens: range  # among all the drafted tokens of their step
