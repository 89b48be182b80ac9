"""Follows an answer through a text that it may repeat: a prediction, or the text layer of its pages."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLTokenizer

from trifocal_shard.speculation.draft import Source
from trifocal_shard.speculation.lookup import Candidate

_SPACES = re.compile(rb"\s{0,256}")
# These are in bytes.
_TOKENIZED = 32  # to find the next token
_SKIPPED = 16  # at most, where the answer leaves something out
_SHORTEST_AFTER_SKIP = 3
_SEARCHED = 6, 12, 24  # the lengths of the answer's ends that are looked for anywhere
_NEARBY = 1024  # on each side, where they are looked for if the whole text has been searched too often
_SEARCHED_PER_TOKEN = 16_384  # on average, so that a long text does not hold the model thread up


class TextPlace(NamedTuple):
    position: int = 0
    matched: int = 0  # bytes before it that the answer has repeated; 0 after a token that the text lacks
    recent: bytes = b""  # the answer's end, since its last special token


class ByteTokenizer:
    """Goes between tokens and bytes."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.backend = tokenizer
        self.first_token = lru_cache(4096)(self._first_token)  # a place is asked for by a draft, and again once kept

    def _first_token(self, text: bytes) -> int | None:
        """Return the token that a text begins with, or None if the vocabulary has none for its bytes."""
        if b"<" in text:  # reading special tokens makes the library cut the text at every bracket
            token_ids = self.backend.tokenize_bytes(text, parse_special=True)
            if any(map(self.backend.is_special_token, token_ids[:2])):
                return token_ids[0]
        return next(iter(self.backend.tokenize_bytes(text)), None)


class TextLookup:
    """Matches bytes and not tokens, and forgives white space: a word after a tag is another token than after a space.

    Where the answer has something that the text lacks, such as markup, the place waits. Where the answer leaves
    something out or goes elsewhere, the place is found again, first nearby and then anywhere.
    """

    def __init__(self, text: bytes, source: Source, tokenizer: ByteTokenizer) -> None:
        self._text = text
        self._source = source
        self._tokenizer = tokenizer
        self._search_credit = len(text)  # bytes

    def extend(self, token_ids: Sequence[int]) -> None:
        self._search_credit = min(self._search_credit + _SEARCHED_PER_TOKEN * len(token_ids), 2 * len(self._text))

    def candidates(self, place: TextPlace) -> list[Candidate]:
        """Return the next token as the text has it, and with its space dropped or one added."""
        ahead = self._text[place.position : place.position + _TOKENIZED]
        if not ahead:
            return []
        found = self._candidate(ahead, "as written", _prior(place))
        if ahead[:1].isspace():
            return found + self._candidate(ahead.lstrip(), "space dropped", 0.15)
        return found + self._candidate(b" " + ahead, "space added", 0.05)

    def after(self, place: TextPlace, token_id: int) -> TextPlace:
        position, matched, recent = place
        text = self._text
        spelled = self._tokenizer.backend.decode_bytes([token_id])
        is_special = self._tokenizer.backend.is_special_token(token_id)
        recent = b"" if is_special else (recent + spelled)[-_SEARCHED[-1] :]
        if text.startswith(spelled, position):
            return TextPlace(position + len(spelled), matched + len(spelled), recent)

        word = spelled.strip()
        if not word:
            return TextPlace(position, matched, recent)
        start = _SPACES.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith(word, start):
            return TextPlace(start + len(word), matched + len(word), recent)
        if len(word) >= _SHORTEST_AFTER_SKIP and (found := text.find(word, start, start + _SKIPPED + len(word))) >= 0:
            return TextPlace(found + len(word), len(word), recent)
        return self._search(recent, position)

    def _candidate(self, ahead: bytes, rule: str, prior: float) -> list[Candidate]:
        token_id = self._tokenizer.first_token(ahead)
        return [] if token_id is None else [Candidate(token_id, self._source, rule, prior)]

    def _search(self, recent: bytes, position: int) -> TextPlace:
        """Return the place after the longest end of the answer that the text has, if it can be ahead of `position`."""
        place = TextPlace(position, 0, recent)
        if len(recent) < _SEARCHED[0]:
            return place
        start = max(0, position - _NEARBY)
        stop = position + _NEARBY
        if self._search_credit >= len(self._text):
            self._search_credit -= len(self._text)
            start = 0
            stop = len(self._text)
        for length in _SEARCHED:
            if length > len(recent):
                break
            found = self._text.find(recent[-length:], max(0, position - length), stop)
            if found < 0:
                found = self._text.find(recent[-length:], start, position)
            if found < 0:
                break
            place = TextPlace(found + length, length, recent)
        return place


def _prior(place: TextPlace) -> float:
    if place.matched == 0:
        return 0.2
    if place.matched < 8:
        return 0.6
    return 0.85 if place.matched < 32 else 0.9
