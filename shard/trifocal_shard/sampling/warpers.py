"""Reshapes the distribution that a token is drawn from: temperature, top-k, top-p, min-p and typical-p.

A warper works in place on [samples, candidates] logits, given its setting for each sample.
"""

import math

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_shard.sampling.metadata import upload_for, within_float32


def _temperature(logits: Tensor, temperature: Tensor, kernels: Kernels) -> Tensor:
    return logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature[:, None])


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


def warp(logits: Tensor, settings: np.ndarray, kernels: Kernels) -> None:
    """Warp the logits of samples that are not greedy, in place, each by its own settings."""
    for name, warper in _WARPERS.items():
        (samples,) = (settings[name] != (1 if name == "temperature" else 0)).nonzero()
        if len(samples) == 0:
            continue
        values = upload_for(logits, within_float32(settings[name][samples]))
        if len(samples) == len(logits):
            warper(logits, values, kernels)
        else:
            index = upload_for(logits, samples, np.int64)
            logits[index] = warper(logits[index], values, kernels)
