"""Looks the newest tokens up in the prompt and the answer so far: prompt lookup, or n-gram speculation."""

from collections.abc import Sequence
from typing import NamedTuple

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.speculation.draft import Source
from trifocal_shard.speculation.lookup import Candidate

_LONGEST_SEARCH = 8  # tokens
_WINDOW = 16_384  # the latest tokens, which are searched
_PRIOR_BY_LENGTH = [0, 0.15, 0.3, 0.45, 0.55, 0.55, 0.55, 0.55, *[0.7] * 8, 0.9]  # of a match
_ALIGNED_PRIOR = 0.3
_ALIGNED_PRIOR_AFTER_MISS = 0.15
_NOWHERE = -1


class TokenPlace(NamedTuple):
    recent: str = ""  # the newest tokens
    match_end: int = _NOWHERE  # of an earlier run that equals them
    match_length: int = 0
    aligned: int = _NOWHERE  # the next token of a run that equals them but for single tokens
    has_missed: bool = False  # whether the newest is such a token


class TokenLookup:
    """Proposes what followed the newest tokens before.

    It also follows an older match across single tokens that differ, as the numbers do in tags or records of one form.
    Tokens are kept as the characters of a string, so that `str.rfind` does the searching and there is no index.
    """

    def __init__(self, prompt_ids: list[int]) -> None:
        self._tokens = _as_string(prompt_ids[-_WINDOW:])
        self._prompt_length = len(self._tokens)

    def extend(self, token_ids: Sequence[int]) -> None:
        """Add tokens of the answer to those that are searched."""
        self._tokens += _as_string(token_ids)

    def candidates(self, place: TokenPlace) -> list[Candidate]:
        tokens = self._tokens
        _, match_end, match_length, aligned, has_missed = place
        found = []
        if 0 <= match_end < len(tokens):
            prior = _PRIOR_BY_LENGTH[min(match_length, len(_PRIOR_BY_LENGTH) - 1)]
            found.append(Candidate(ord(tokens[match_end]), self._source_at(match_end), "match", prior))
        if 0 <= aligned < len(tokens) and aligned != match_end:
            prior = _ALIGNED_PRIOR_AFTER_MISS if has_missed else _ALIGNED_PRIOR
            found.append(Candidate(ord(tokens[aligned]), self._source_at(aligned), "aligned", prior))
        return found

    def after(self, place: TokenPlace, token_id: int) -> TokenPlace:
        recent, match_end, match_length, aligned, had_missed = place
        token = chr(token_id)
        recent = (recent + token)[-_LONGEST_SEARCH:]
        if match_length >= _LONGEST_SEARCH and self._tokens.startswith(token, match_end):
            match_end += 1
            match_length += 1
            if match_end == len(self._tokens):  # a draft has come round a loop
                match_end, _ = self._search(recent)
        else:
            match_end, match_length = self._search(recent)

        has_missed = not self._tokens.startswith(token, aligned)
        if aligned == _NOWHERE or (has_missed and had_missed):
            return TokenPlace(recent, match_end, match_length, aligned=match_end)
        return TokenPlace(recent, match_end, match_length, aligned + 1, has_missed)

    def _search(self, recent: str) -> tuple[int, int]:
        """Return the end and the length of the latest of the longest matches that some token follows."""
        tokens = self._tokens
        start = max(0, len(tokens) - _WINDOW)
        end = len(tokens) - 1
        for length in range(1, len(recent) + 1):
            found = tokens.rfind(recent[-length:], start, end)
            if found < 0:
                return (end, length - 1) if length > 1 else (_NOWHERE, 0)
            end = found + length  # a longer match ends no later
        return end, len(recent)

    def _source_at(self, index: int) -> Source:
        return pb.DRAFT_SOURCE_PROMPT if index < self._prompt_length else pb.DRAFT_SOURCE_ANSWER


def _as_string(token_ids: Sequence[int]) -> str:
    return "".join(map(chr, token_ids))
