"""Adds to the logits of single tokens, in place: `logit_bias` and `min_new_tokens`."""

import math

import numpy as np
from torch import Tensor

from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for
from trifocal_shard.state.group import RowGroup

_MAX_SCATTERED_BIASES = 1024  # of a request. More are added as one vector, whose cost does not grow with their number.


def add_biases(logits: Tensor, metadata: SamplingMetadata) -> None:
    scattered = {}
    for index, row in metadata.rows_having("bias_count"):
        if len(row.group.biases) > _MAX_SCATTERED_BIASES:
            logits[index].add_(_dense_biases(row.group, logits))
        else:
            scattered[index] = row.group
    if scattered:
        groups = scattered.values()
        entries = _entries(logits, list(scattered), [group.biased_token_ids for group in groups])
        logits[entries] += upload_for(logits, np.concatenate([group.biases for group in groups]))


def forbid_early_stops(logits: Tensor, metadata: SamplingMetadata, exempt: set[int]) -> None:
    samples = metadata.samples
    early = [
        index
        for index, row in metadata.rows_having("min_new_tokens")
        if samples.generated[index] < row.group.min_new_tokens and index not in exempt
    ]
    if early:
        stop_token_ids = [list(samples.rows[index].group.stop_token_ids) for index in early]
        logits[_entries(logits, early, stop_token_ids)] -= math.inf


def _dense_biases(group: RowGroup, logits: Tensor) -> Tensor:  # [vocabulary]
    if group.dense_biases is None:
        biases = np.zeros(logits.shape[1], np.float32)
        biases[group.biased_token_ids] = group.biases
        group.dense_biases = upload_for(logits, biases)
    return group.dense_biases


def _entries(logits: Tensor, samples: list[int], token_ids: list) -> tuple[Tensor, Tensor]:
    """Given some token ids for each of some samples, return the row and the column in `logits` of every one."""
    owners = np.repeat(samples, [len(ids) for ids in token_ids])
    return upload_for(logits, owners, np.int64), upload_for(logits, np.concatenate(token_ids), np.int64)
