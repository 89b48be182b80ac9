"""Changes the logits of single tokens: `logit_bias`, `min_new_tokens`, and the three penalties.

Each function works in place on [samples, vocabulary] logits, and returns the indexes of the samples that it changed.
"""

import math

import numpy as np
import torch
from torch import Tensor

from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for, within_float32
from trifocal_shard.scheduling.plan import Sample
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.token_counts import TokenCounts

_MAX_SCATTERED_BIASES = 1024  # of a request. More are added as one vector, whose cost does not grow with their number.


def add_biases(logits: Tensor, metadata: SamplingMetadata) -> list[int]:
    biased = metadata.having("bias_count").tolist()
    scattered = []
    for index in biased:
        group = metadata.samples[index].row.group
        if len(group.biases) > _MAX_SCATTERED_BIASES:
            logits[index].add_(_dense_biases(group, logits))
        else:
            scattered.append(index)
    if scattered:
        groups = [metadata.samples[index].row.group for index in scattered]
        owners, token_ids = _entries(logits, scattered, [group.biased_token_ids for group in groups])
        logits[owners, token_ids] += upload_for(logits, np.concatenate([group.biases for group in groups]))
    return biased


def _dense_biases(group: RowGroup, logits: Tensor) -> Tensor:  # [vocabulary]
    if group.dense_biases is None:
        biases = np.zeros(logits.shape[1], np.float32)
        biases[group.biased_token_ids] = group.biases
        group.dense_biases = upload_for(logits, biases)
    return group.dense_biases


def forbid_early_stops(logits: Tensor, metadata: SamplingMetadata) -> list[int]:
    early = []
    stop_token_ids = []
    for index in metadata.having("min_new_tokens").tolist():
        sample = metadata.samples[index]
        if sample.generated < sample.row.group.min_new_tokens:
            early.append(index)
            stop_token_ids.append(list(sample.row.group.stop_token_ids))
    if early:
        owners, token_ids = _entries(logits, early, stop_token_ids)
        logits[owners, token_ids] -= math.inf
    return early


def apply_penalties(logits: Tensor, metadata: SamplingMetadata) -> list[int]:
    """The repetition penalty counts the prompt too. The other two count generated tokens, unless the dialect says."""
    penalized = list(metadata.token_counts)
    if not penalized:
        return []
    tables = [_with_draft(metadata.token_counts[index], metadata.samples[index]) for index in penalized]
    owners, token_ids = _entries(logits, penalized, [table.token_ids for table in tables])
    counts = upload_for(logits, np.concatenate([table.counts for table in tables]))

    pending = metadata.pending_token_ids
    if pending is not None:
        # Each pending token gets a new entry. If it has one already, both get the same count, and write the same.
        new_owners = upload_for(logits, penalized, np.int64)
        is_pending = token_ids == pending[owners]
        new_counts = counts.new_ones(len(logits)).index_add_(0, owners, counts * is_pending)[new_owners]
        owners = torch.cat([owners, new_owners])
        token_ids = torch.cat([token_ids, pending[new_owners]])
        counts = torch.cat([counts + is_pending, new_counts])

    settings = metadata.settings
    repetition = np.where(settings["repetition_penalty"] > 0, within_float32(settings["repetition_penalty"]), 1)
    penalties = upload_for(logits, [repetition, settings["frequency_penalty"], settings["presence_penalty"]])
    repetition_penalty, frequency_penalty, presence_penalty = penalties[:, owners]

    values = logits[owners, token_ids]
    values = torch.where(values > 0, values / repetition_penalty, values * repetition_penalty)
    logits[owners, token_ids] = values - counts * frequency_penalty - counts.sign() * presence_penalty
    return penalized


def _with_draft(counts: TokenCounts, sample: Sample) -> TokenCounts:
    """Count the drafted tokens before a sample in a copy, so that a rejected one leaves no trace."""
    if not sample.draft:
        return counts
    counts = counts.copy()
    for token_id in sample.draft:
        counts.add(token_id)
    return counts


def _entries(logits: Tensor, samples: list[int], token_ids: list) -> tuple[Tensor, Tensor]:
    """Given some token ids for each of some samples, return the row and the column in `logits` of every one."""
    owners = np.repeat(samples, [len(ids) for ids in token_ids])
    return upload_for(logits, owners, np.int64), upload_for(logits, np.concatenate(token_ids), np.int64)
