"""Rules out tokens: those outside `allowed_token_ids`, and those that would complete one of `bad_words`."""

import math

import numpy as np
from torch import Tensor

from trifocal_shard.sampling.metadata import SamplingMetadata, upload_for
from trifocal_shard.state.group import RowGroup

NO_TOKEN_LEFT = "`allowed_token_ids` and `bad_words` rule out every token that the rest of the request allows"


def apply_bans(logits: Tensor, metadata: SamplingMetadata, exempt: set[int]) -> None:
    """Work in place on [samples, vocabulary] logits."""
    entries = []
    for index, row in metadata.rows_having("has_bans"):
        if index in exempt:
            continue
        logits[index].masked_fill_(_always_banned(row.group, logits), -math.inf)
        bad_words = row.group.bad_words
        recent = row.generated[-bad_words.longest_head :]
        if draft := metadata.samples.drafts.get(index):
            recent += draft.token_ids
        entries += [(index, token_id) for token_id in bad_words.endings_after(recent)]
    if entries:
        logits[upload_for(logits, entries, np.int64).unbind(1)] -= math.inf


def _always_banned(group: RowGroup, logits: Tensor) -> Tensor:  # [vocabulary], bool
    if group.banned_mask is None:
        is_banned = np.full(logits.shape[1], len(group.allowed_token_ids) > 0)
        is_banned[group.allowed_token_ids] = False
        is_banned[group.bad_words.single_ids] = True
        group.banned_mask = upload_for(logits, is_banned, bool)
    return group.banned_mask
