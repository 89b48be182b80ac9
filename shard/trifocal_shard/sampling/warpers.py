"""Reshapes the distribution that a token is drawn from: temperature, top-k, top-p, min-p and typical-p.

A warper takes [samples, vocabulary] logits, which it may overwrite, and its setting for each sample.
"""

import math

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for, within_float32


def _temperature(logits: Tensor, temperature: Tensor, kernels: Kernels) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)) / temperature[:, None]


def _top_k(logits: Tensor, k: Tensor, kernels: Kernels) -> Tensor:
    return _keep_best(logits, kernels, scores=logits, weights=torch.ones_like(logits), total=k)


def _top_p(logits: Tensor, p: Tensor, kernels: Kernels) -> Tensor:
    return _keep_best(logits, kernels, scores=logits, weights=logits.softmax(-1), total=p)


def _min_p(logits: Tensor, p: Tensor, kernels: Kernels) -> Tensor:
    probabilities = logits.softmax(-1)
    least = probabilities.amax(-1, keepdim=True) * p[:, None]
    return logits.masked_fill_(probabilities < least, -math.inf)


def _typical_p(logits: Tensor, p: Tensor, kernels: Kernels) -> Tensor:
    probabilities = logits.softmax(-1)
    logprobs = logits.log_softmax(-1)
    mean_logprob = (probabilities * logprobs).nan_to_num_(0.0).cumsum(-1)[:, -1:]
    typicality = -(logprobs - mean_logprob).abs()
    return _keep_best(logits, kernels, scores=typicality, weights=probabilities, total=p)


def _keep_best(logits: Tensor, kernels: Kernels, scores: Tensor, weights: Tensor, total: Tensor) -> Tensor:
    """Keep the tokens with the highest scores, as far as it takes for their weights to reach the total."""
    lowest_kept = kernels.cutoff(scores, weights, total)
    return logits.masked_fill_(scores < lowest_kept[:, None], -math.inf)


# By the field of `Sampling` that sets each, in transformers' order.
_WARPERS = {"temperature": _temperature, "top_k": _top_k, "top_p": _top_p, "min_p": _min_p, "typical_p": _typical_p}


def apply_warpers(logits: Tensor, metadata: SamplingMetadata, kernels: Kernels) -> list[int]:
    """Warp the logits of the samples that are not greedy, in place, and return the indexes of those that changed."""
    drawn = metadata.having("temperature")
    if len(drawn) == 0:
        return []
    changed = []
    for name, warp in _WARPERS.items():
        settings = metadata.settings[name][drawn]
        is_on = settings != (1 if name == "temperature" else 0)
        if is_on.any():
            index = upload_for(logits, drawn[is_on], np.int64)
            logits[index] = warp(logits[index], upload_for(logits, within_float32(settings[is_on])), kernels)
            changed += drawn[is_on].tolist()
    return changed
