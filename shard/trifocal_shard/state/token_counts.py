"""How often each token has occurred in a row, for the penalties."""

import copy
from array import array

import numpy as np


class TokenCounts:
    """Two flat arrays with an entry for each distinct token, so that a step copies them and counts nothing."""

    def __init__(self, token_ids: np.ndarray, counts: np.ndarray) -> None:
        self.token_ids = array("q", token_ids.tolist())
        self.counts = array("f", counts.tolist())
        self._entries = dict(zip(self.token_ids, range(len(token_ids)), strict=True))

    @classmethod
    def of_prompt(cls, prompt: np.ndarray, is_counted: bool) -> "TokenCounts":
        """A prompt's tokens always get entries, since the repetition penalty applies at a count of 0 too."""
        token_ids, counts = np.unique(prompt, return_counts=True)
        return cls(token_ids, counts if is_counted else np.zeros_like(counts))

    def __len__(self) -> int:
        return len(self.token_ids)

    def add(self, token_id: int) -> None:
        if token_id in self._entries:
            self.counts[self._entries[token_id]] += 1
        else:
            self._entries[token_id] = len(self.token_ids)
            self.token_ids.append(token_id)
            self.counts.append(1)

    def copy(self) -> "TokenCounts":
        """Return a copy. Beams make one at every step, so nothing is built anew."""
        other = copy.copy(self)
        other.token_ids = self.token_ids[:]
        other.counts = self.counts[:]
        other._entries = self._entries.copy()
        return other
