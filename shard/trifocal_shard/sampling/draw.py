"""Takes the likeliest token for a greedy sample, and draws one for each other."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_shard.sampling.metadata import SamplingMetadata, index_of, upload_for
from trifocal_shard.sampling.warpers import warp

# A top-k up to this is taken first, so that all later work is on a few candidates and not on the vocabulary.
SMALL_TOP_K = 64
# Top-k also keeps the tokens that tie with the k-th, as 16-bit logits often do. This leaves room for them.
_CANDIDATES = 2 * SMALL_TOP_K
_HASH = hashlib.blake2b(digest_size=3)
_BYTE_VALUES = np.array([2.0**-24, 2.0**-16, 2.0**-8])


def choose_tokens(logits: Tensor, metadata: SamplingMetadata, kernels: Kernels) -> Tensor:  # [samples]
    """Choose from [samples, vocabulary] logits. Those whose log-probabilities are reported end up warped."""
    settings = metadata.settings
    drawn = metadata.having("temperature")
    if len(drawn) == 0:
        return kernels.argmax(logits)

    top_k = settings["top_k"][drawn]
    is_small = (top_k > 0) & (top_k <= SMALL_TOP_K)
    has_greedy = len(drawn) < len(logits)
    token_ids = kernels.argmax(logits) if has_greedy else logits.new_empty(len(logits), dtype=torch.int64)
    for samples, takes_top_k_first in (drawn[is_small], True), (drawn[~is_small], False):
        if len(samples):
            index = index_of(logits, samples)
            own_settings = settings.take(samples)
            candidates = _best_candidates(logits[index]) if takes_top_k_first else _Candidates(logits[index])
            warp(candidates.logits, own_settings, kernels)
            points = uniform(own_settings["seed"], metadata.samples.generated[samples])
            token_ids[index] = candidates.draw(upload_for(logits, points), kernels)
            if own_settings["processed_logprobs"].any() or own_settings["beam_candidates"].any():
                logits[index] = candidates.over_vocabulary(logits.shape[1])
    return token_ids


def uniform(seeds: np.ndarray, indexes: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each token. With no generator's state to keep, a resumed row draws the same."""
    keys = np.empty((len(seeds), 2), "<u8")
    keys[:, 0] = seeds
    keys[:, 1] = indexes
    digests = []
    for key in keys.view("V16")[:, 0].tolist():
        digest = _HASH.copy()  # which takes half as long as making a new one
        digest.update(key)
        digests.append(digest.digest())
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 3) @ _BYTE_VALUES


class _Candidates(NamedTuple):
    """The tokens that some samples draw from, in the vocabulary's order."""

    logits: Tensor  # [samples, candidates]
    token_ids: Tensor | None = None  # likewise, unless the candidates are the whole vocabulary

    def draw(self, points: Tensor, kernels: Kernels) -> Tensor:  # [samples]
        """Return the token at which each sample's running sum of probabilities passes its point."""
        cumulative = self.logits.softmax(-1).cumsum(-1)
        found = torch.searchsorted(cumulative, points[:, None] * cumulative[:, -1:], right=True)
        found.clamp_(max=self.logits.shape[1] - 1)
        # A GPU's running sum is not exactly flat over tokens that were ruled out, so one of them can be found.
        is_allowed = self.logits.gather(-1, found) > -math.inf
        found = torch.where(is_allowed, found, kernels.argmax(self.logits)[:, None])
        return (found if self.token_ids is None else self.token_ids.gather(-1, found))[:, 0]

    def over_vocabulary(self, vocab_size: int) -> Tensor:  # [samples, vocabulary]
        """Return the logits, with minus infinity for each token that is no candidate."""
        if self.token_ids is None:
            return self.logits
        return self.logits.new_full((len(self.logits), vocab_size), -math.inf).scatter_(-1, self.token_ids, self.logits)


def _best_candidates(logits: Tensor) -> _Candidates:
    best = logits.topk(min(_CANDIDATES, logits.shape[1]), sorted=False).indices
    token_ids = best.sort().values  # so that a point finds the same token as in the whole vocabulary
    return _Candidates(logits.gather(-1, token_ids), token_ids)
