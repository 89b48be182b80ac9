"""Guesses one row's next tokens, by asking all its lookups at each token and trusting the one that has earned it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trifocal_shard.speculation.draft import Guess
from trifocal_shard.speculation.hit_rates import HitRates
from trifocal_shard.speculation.lookup import SURE_PRIOR, Candidate, Lookup
from trifocal_shard.speculation.text_lookup import ByteTokenizer, TextLookup, TextPlace
from trifocal_shard.speculation.token_lookup import TokenLookup, TokenPlace
from trifocal_shard.state.group import RowGroup

# The most tokens that are followed at once. A row that is further ahead, as after a preemption, finds its places again.
_MOST_FOLLOWED = 40
_MOST_FOLLOWED_WHEN_LOST = 6
_SLEEP_TOKENS = 24
_LOW_SUCCESS = 0.3
_SUCCESS_DECAY = 0.95


class Guesser:
    """Follows a row's answer. Every token teaches it, drafted or not, so a row that stops drafting can resume."""

    def __init__(self, group: RowGroup, tokenizer: ByteTokenizer | None) -> None:
        self.success = 0.0  # the share of recent tokens that it guessed
        is_text = np.ones(len(group.prompt), bool)
        for span in group.images:
            is_text[span.token_indexes] = False
        self._lookups: list[Lookup] = []
        self._places: list[Any] = []
        for source, text in group.draft_texts.items():
            if text and tokenizer:
                self._lookups.append(TextLookup(text, source, tokenizer))
                self._places.append(TextPlace())
                self.success = 0.5
        # The history comes last, so that what the request has predicted gets the credit.
        self._lookups.append(TokenLookup(group.prompt[is_text].tolist()))
        self._places.append(TokenPlace())
        self._rates = HitRates()
        self._followed = 0  # tokens of the answer
        self._previous_id = -1
        self._candidates = self._candidates_at(self._places)

    def may_sleep(self, generated_count: int) -> bool:
        """Return whether the guesser is lost, and has looked for its place not long ago."""
        return generated_count - self._followed < _SLEEP_TOKENS and self._is_lost()

    def follow(self, generated: Sequence[int]) -> None:
        """Catch up with the row's answer."""
        most = _MOST_FOLLOWED_WHEN_LOST if self._is_lost() else _MOST_FOLLOWED
        start = max(self._followed, len(generated) - most)
        if start > self._followed:
            self._candidates = []  # which were for a token that is skipped
            self._extend(generated[self._followed : start])
        for token_id in generated[start:]:
            is_guessed = False
            for candidate in self._candidates:
                is_hit = candidate.token_id == token_id
                self._rates.count(candidate, self._previous_id, is_hit)
                is_guessed |= is_hit
            self.success = _SUCCESS_DECAY * self.success + (1 - _SUCCESS_DECAY) * is_guessed
            self._extend([token_id])
            self._places = self._places_after(self._places, token_id)
            self._candidates = self._candidates_at(self._places)
            self._previous_id = token_id
        self._followed = len(generated)

    def guesses(self, draft_ids: list[int]) -> Iterator[Guess | None]:
        """Yield the best guess at the token after the draft. Between two, the caller adds a token to `draft_ids`."""
        places = self._places
        candidates = self._candidates
        previous_id = self._previous_id
        while True:
            yield self._best(candidates, previous_id)
            previous_id = draft_ids[-1]
            places = self._places_after(places, previous_id)
            candidates = self._candidates_at(places)

    def _extend(self, token_ids: Sequence[int]) -> None:
        for lookup in self._lookups:
            lookup.extend(token_ids)

    def _is_lost(self) -> bool:
        return self.success < _LOW_SUCCESS and all(candidate.prior <= SURE_PRIOR for candidate in self._candidates)

    def _best(self, candidates: list[Candidate], previous_id: int) -> Guess | None:
        """Return the likeliest token, which is credited to the first lookup that has it."""
        if not candidates:
            return None
        chances = [self._rates.chance(candidate, previous_id, self.success) for candidate in candidates]
        chance = max(chances)
        token_id = candidates[chances.index(chance)].token_id
        source = next(candidate.source for candidate in candidates if candidate.token_id == token_id)
        return Guess(token_id, chance, source)

    def _places_after(self, places: list[Any], token_id: int) -> list[Any]:
        return [lookup.after(place, token_id) for lookup, place in zip(self._lookups, places, strict=True)]

    def _candidates_at(self, places: list[Any]) -> list[Candidate]:
        found = []
        for lookup, place in zip(self._lookups, places, strict=True):
            found += lookup.candidates(place)
        return found
