"""Chooses each sample's token, by its own row's settings. Nothing is read back from the device.

Only operations whose result for a row does not depend on the other rows are used: on a CPU that rules out `sum`,
which splits a lone row between threads.
"""

import math

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_shard.sampling.bans import apply_bans
from trifocal_shard.sampling.biases import add_biases, forbid_early_stops
from trifocal_shard.sampling.draw import choose_tokens
from trifocal_shard.sampling.grammars import apply_masks, matcher_masks
from trifocal_shard.sampling.metadata import SamplingMetadata, index_of, upload_for
from trifocal_shard.sampling.output import SamplerOutput
from trifocal_shard.sampling.penalties import Penalties
from trifocal_shard.state.matcher import ForcedToken


class Sampler:
    """Applies every setting in transformers' order. It owns the device's counts of tokens for the penalties."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._penalties = Penalties(kernels)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        """Choose from [samples, vocabulary] float32 logits, which are overwritten."""
        beams = metadata.having("beam_candidates")
        processed = metadata.having("processed_logprobs")
        if len(processed) == len(metadata.samples) and len(beams) == 0:
            token_ids = self._choose(logits, metadata)
            logprobs = self._kernels.log_softmax(logits)
        else:
            logprobs = self._kernels.log_softmax(logits)
            # transformers' beam search penalises log-probabilities, and does not normalise again.
            _copy_rows(logits, logprobs, beams)
            token_ids = self._choose(logits, metadata)
            if len(processed):
                index = index_of(logits, processed)
                logprobs[index] = self._kernels.log_softmax(logits[index])
            _copy_rows(logprobs, logits, beams)

        banning = metadata.having("has_bans")
        if len(banning):  # where no token is left, the chosen one's log-probability says so
            rows = upload_for(logits, banning, np.int64)
            chosen = rows, token_ids[rows]
            logprobs[chosen] += torch.where(logits[chosen] > -math.inf, 0, -math.inf)
        return _with_logprobs(token_ids, logprobs, metadata)

    def _choose(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:  # [samples]
        masks = matcher_masks(metadata)
        forced = {index for index, mask in masks.items() if isinstance(mask, ForcedToken)}
        add_biases(logits, metadata)
        forbid_early_stops(logits, metadata, exempt=forced)
        self._penalties.apply(logits, metadata)
        apply_bans(logits, metadata, exempt=forced)
        apply_masks(logits, masks, self._kernels)
        return choose_tokens(logits, metadata, self._kernels)


def _copy_rows(target: Tensor, source: Tensor, samples: np.ndarray) -> None:
    if len(samples):
        index = index_of(target, samples)
        target[index] = source[index]


def _with_logprobs(token_ids: Tensor, logprobs: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
    """Add the chosen tokens' log-probabilities, and as many of the likeliest tokens as each sample needs."""
    settings = metadata.settings
    top_counts = np.maximum(settings["top_logprobs"], settings["beam_candidates"])
    distinct_counts = {int(count) for count in set(top_counts.tolist()) if count}

    output = SamplerOutput.of_chosen(token_ids, logprobs, max(distinct_counts, default=0))
    for count in distinct_counts:  # apart, because how `topk` breaks a tie depends on its k
        index = index_of(logprobs, np.flatnonzero(top_counts == count))
        top = logprobs[index].topk(min(count, logprobs.shape[1]))
        output.set_likeliest(index, top.indices, top.values)
    return output
