"""The runs of tokens that a request's answers must not contain."""

from collections import defaultdict
from collections.abc import Iterable, Sequence


class BadWords:
    """Finds the tokens that would complete a bad word, with one lookup for each length that the words have."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self.single_ids: list[int] = []  # the words of one token, which are banned everywhere
        self._endings_by_head: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            if len(word) == 1:
                self.single_ids.append(word[0])
            else:
                self._endings_by_head[tuple(word[:-1])].append(word[-1])
        self._head_lengths = {len(head) for head in self._endings_by_head}
        self.longest_head = max(self._head_lengths, default=1)

    def endings_after(self, token_ids: Sequence[int]) -> list[int]:
        """Return the tokens that would complete a bad word if they followed these."""
        endings = []
        for length in self._head_lengths:
            if length <= len(token_ids):
                head = tuple(token_ids[len(token_ids) - length :])
                endings += self._endings_by_head.get(head, [])
        return endings
