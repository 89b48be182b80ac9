"""Grows one row's draft, a token at a time, within its grammar."""

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.speculation.draft import Draft, Guess
from trifocal_shard.speculation.guesser import Guesser
from trifocal_shard.state.row import Row


class RowDraft:
    """A draft, and the guess that would come next in it. It moves neither the row nor its matcher."""

    def __init__(self, row: Row, guesser: Guesser, max_tokens: int) -> None:
        self.draft = Draft()
        self.expected_tokens = 1.0  # that the row gets from the step
        self._chance_of_all = 1.0
        self._max_tokens = min(max_tokens, row.group.max_draft_tokens, row.tokens_left - 1)
        self._group = row.group
        self._matcher = row.matcher  # after the draft. With the first token it becomes a copy.
        self._guesses = guesser.guesses(self.draft.token_ids)
        self._next = self._guess()

    @property
    def gain(self) -> float:
        """The share by which the next guess would raise the row's expected tokens."""
        return self._chance_of_all * self._next.chance / self.expected_tokens if self._next else 0

    def grow(self) -> bool:
        """Add the next guess, unless the grammar refuses it. Return whether it was added."""
        guess = self._next
        self._next = None
        if guess is None or not self._pass_grammar(guess.token_id):
            return False
        self.draft.token_ids.append(guess.token_id)
        self.draft.sources.append(guess.source)
        self._chance_of_all *= guess.chance
        self.expected_tokens += self._chance_of_all
        self._next = self._guess()
        return True

    def _guess(self) -> Guess | None:
        if len(self.draft) >= self._max_tokens:
            return None
        guess = next(self._guesses)
        if self._matcher and (forced := self._matcher.compute_ff_tokens()):
            source = guess.source if guess and guess.token_id == forced[0] else pb.DRAFT_SOURCE_GRAMMAR
            guess = Guess(forced[0], 1, source)
        if guess and guess.token_id in self._group.stop_token_ids:
            return None  # nothing would be sampled after it
        return guess

    def _pass_grammar(self, token_id: int) -> bool:
        """Note the mask after a token. If the shared lexer gives up there, the router retries with no drafts."""
        if not self._matcher:
            return True
        if not self.draft:
            self._matcher = self._matcher.deep_copy()
            self._group.has_drafted_in_grammar = True
        if not self._matcher.try_consume_tokens([token_id]):
            return False
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            return False
        self.draft.masks.append(mask)
        return True
