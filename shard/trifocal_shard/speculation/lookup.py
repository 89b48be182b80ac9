"""What every lookup offers: it follows an answer through something that the answer may repeat."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from trifocal_shard.speculation.draft import Source

Place = TypeVar("Place")

SURE_PRIOR = 0.5  # a candidate's prior is above this once its lookup has found its place


class Candidate(NamedTuple):
    """A token that may come next."""

    token_id: int
    source: Source
    rule: str  # by which the lookup found it
    prior: float  # how often such a candidate is right, in a row of which nothing is known


class Lookup(Protocol[Place]):
    """A place says where the answer is. It is never changed, so a draft can run ahead of the answer at no cost."""

    def extend(self, token_ids: Sequence[int]) -> None:
        """Note tokens that the row has kept."""

    def candidates(self, place: Place) -> list[Candidate]: ...

    def after(self, place: Place, token_id: int) -> Place:
        """Return where the answer is after one more token, which need not be a candidate."""
