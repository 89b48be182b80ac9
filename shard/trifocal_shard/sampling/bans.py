"""Rules out tokens: those outside `allowed_token_ids`, and those that would complete one of `bad_words`."""

import math

import numpy as np
from torch import Tensor

from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for
from trifocal_shard.scheduling.plan import Sample
from trifocal_shard.state.bad_words import Ending
from trifocal_shard.state.group import RowGroup

NO_TOKEN_LEFT = "`allowed_token_ids` and `bad_words` rule out every token that the rest of the request allows"


def apply_bans(logits: Tensor, metadata: SamplingMetadata) -> list[int]:
    """Work in place on [samples, vocabulary] logits, and return the indexes of the samples that have bans."""
    banning = metadata.having("has_bans").tolist()
    pending = metadata.pending_token_ids
    owners: list[int] = []
    endings: list[Ending] = []
    for index in banning:
        sample = metadata.samples[index]
        logits[index].masked_fill_(_always_banned(sample.row.group, logits), -math.inf)
        own_endings = _open_endings(sample, is_newest_pending=pending is not None)
        owners += [index] * len(own_endings)
        endings += own_endings
    if not endings:
        return banning

    rows = upload_for(logits, owners, np.int64)
    previous_ids, banned_ids = upload_for(logits, endings, np.int64).unbind(1)
    biases = logits.new_full((len(endings),), -math.inf)
    if pending is not None:  # only the device can tell which of the endings have begun
        biases.masked_fill_(pending[rows] != previous_ids, 0)
    logits.index_put_((rows, banned_ids), biases, accumulate=True)
    return banning


def _always_banned(group: RowGroup, logits: Tensor) -> Tensor:  # [vocabulary], bool
    if group.banned_mask is None:
        is_banned = np.full(logits.shape[1], len(group.allowed_token_ids) > 0)
        is_banned[group.allowed_token_ids] = False
        is_banned[group.bad_words.single_ids] = True
        group.banned_mask = upload_for(logits, is_banned, bool)
    return group.banned_mask


def _open_endings(sample: Sample, is_newest_pending: bool) -> list[Ending]:
    """Return the endings that a sample may complete: their first token is its row's newest, or may turn out to be."""
    bad_words = sample.row.group.bad_words
    recent = [*sample.row.generated[-bad_words.longest_head - 1 :], *sample.draft]
    if is_newest_pending:
        return bad_words.endings_after(recent)
    if not recent:
        return []
    return [ending for ending in bad_words.endings_after(recent[:-1]) if ending.previous_id == recent[-1]]
