"""Chooses each sample's token, by its own row's settings. Nothing is read back from the device.

Only operations whose result for a row does not depend on the other rows are used: on a CPU that rules out `sum`,
which splits a lone row between threads.
"""

import hashlib
import math
import struct

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_shard.sampling.bans import apply_bans
from trifocal_shard.sampling.grammars import apply_grammar_masks
from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for
from trifocal_shard.sampling.output import SamplerOutput
from trifocal_shard.sampling.penalties import add_biases, apply_penalties, forbid_early_stops
from trifocal_shard.sampling.warpers import apply_warpers


def sample(logits: Tensor, metadata: SamplingMetadata, kernels: Kernels) -> SamplerOutput:
    """Choose from [samples, vocabulary] float32 logits, which are overwritten."""
    logprobs = logits.log_softmax(-1)
    beams = _index_of(logits, metadata.having("beam_candidates"))
    if beams is not None:  # transformers' beam search penalises log-probabilities, and does not normalise again
        logits[beams] = logprobs[beams]

    changed = process_logits(logits, metadata, kernels)

    processed = _index_of(logits, [index for index in metadata.having("processed_logprobs") if index in changed])
    if processed is not None:
        logprobs[processed] = logits[processed].log_softmax(-1)
    if beams is not None:
        logprobs[beams] = logits[beams]
    token_ids = _choose(logits, metadata, kernels)
    banning = _index_of(logits, metadata.having("has_bans"))
    if banning is not None:  # where no token is left, the chosen one's log-probability says so
        chosen = banning, token_ids[banning]
        logprobs[chosen] += torch.where(logits[chosen] > -math.inf, 0, -math.inf)
    return _with_logprobs(token_ids, logprobs, metadata)


def process_logits(logits: Tensor, metadata: SamplingMetadata, kernels: Kernels) -> set[int]:
    """Apply every setting, in place and in transformers' order. Return the indexes of the samples that had any."""
    changed: set[int] = set()
    changed.update(add_biases(logits, metadata))
    changed.update(forbid_early_stops(logits, metadata))
    changed.update(apply_penalties(logits, metadata))
    changed.update(apply_bans(logits, metadata))
    changed.update(apply_grammar_masks(logits, metadata))
    changed.update(apply_warpers(logits, metadata, kernels))
    return changed


def _uniform(seed: int, index: int) -> float:
    """Return a number in [0, 1) for one token. With no generator's state to keep, a resumed row draws the same."""
    digest = hashlib.blake2b(struct.pack("<2Q", seed, index), digest_size=3).digest()
    return int.from_bytes(digest, "little") / 2**24


def _choose(logits: Tensor, metadata: SamplingMetadata, kernels: Kernels) -> Tensor:  # [samples]
    """Take the likeliest token for a greedy sample, and draw one for each other."""
    token_ids = kernels.argmax(logits)
    drawn = metadata.having("temperature")
    index = _index_of(logits, drawn)
    if index is None:
        return token_ids

    drawn_samples = [metadata.samples[each] for each in drawn.tolist()]
    points = upload_for(logits, [_uniform(each.seed, each.generated) for each in drawn_samples])
    cumulative = logits[index].softmax(-1).cumsum(-1)
    found = torch.searchsorted(cumulative, points[:, None] * cumulative[:, -1:], right=True)[:, 0]
    found = found.clamp(max=logits.shape[1] - 1)
    # A GPU's running sum is not exactly flat over tokens that were ruled out, so one of them can be found.
    is_allowed = logits[index, found] > -math.inf
    token_ids[index] = torch.where(is_allowed, found, token_ids[index])
    return token_ids


def _with_logprobs(token_ids: Tensor, logprobs: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
    """Add the chosen tokens' log-probabilities, and as many of the likeliest tokens as each sample needs."""
    settings = metadata.settings
    top_counts = np.maximum(settings["top_logprobs"], settings["beam_candidates"])
    distinct_counts = {int(count) for count in top_counts.tolist()} - {0}

    output = SamplerOutput.empty(len(token_ids), max(distinct_counts, default=0), logprobs.device)
    output.set_chosen(token_ids, logprobs.gather(-1, token_ids[:, None])[:, 0])
    for count in distinct_counts:  # apart, because how `topk` breaks a tie depends on its k
        index = upload_for(logprobs, np.flatnonzero(top_counts == count), np.int64)
        top = logprobs[index].topk(min(count, logprobs.shape[1]))
        output.set_likeliest(index, top.indices, top.values)
    return output


def _index_of(logits: Tensor, samples: list[int] | np.ndarray) -> Tensor | None:
    """Return the samples as an index into the logits, or None if there are none."""
    return upload_for(logits, samples, np.int64) if len(samples) else None
