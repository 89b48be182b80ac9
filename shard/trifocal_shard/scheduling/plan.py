"""What one step computes: all that passes from planning to the launch and the commit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trifocal_shard.cache.encoder_cache import EncoderJob
from trifocal_shard.cache.kv_cache import Copies
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.state.batch import VlmBatch
from trifocal_shard.state.group import ImageSpan
from trifocal_shard.state.row import Row


class ImageTokens(NamedTuple):
    span: ImageSpan
    tokens: slice  # which of the image's own tokens


class Chunk(NamedTuple):
    """A run of one row's tokens. In a prompt, it may end inside an image."""

    row: Row
    start: int
    stop: int

    def image_parts(self) -> list[ImageTokens]:
        parts = []
        for span in self.row.group.images:
            first, end = span.token_indexes.searchsorted([self.start, self.stop]).tolist()
            if first < end:
                parts.append(ImageTokens(span, slice(first, end)))
        return parts


class EncoderWork(NamedTuple):
    job: EncoderJob
    flops: float


@dataclass
class StepPlan:
    """What one step computes, with its pages reserved. The running rows' tokens come before the prefilling rows'."""

    batch_id: int
    batch: VlmBatch  # those of its rows that decode. Each brings its newest token.
    drafts: dict[int, Draft]  # by index in `batch`: a guess at the row's next tokens, which it brings too
    # [rows of `batch`], if the step before is not committed: which of its samples is the row's newest token, or -1
    pending_samples: np.ndarray | None
    prefills: list[Chunk]
    copies: Copies  # to make before the forward pass
    encoder_work: list[EncoderWork]  # likewise
    prefill_flops: float  # of the decoder
    has_states: bool  # its rows have, of recurrent layers

    @property
    def decode_tokens(self) -> int:
        return len(self.batch) + sum(len(draft) for draft in self.drafts.values())

    @property
    def needs_logits(self) -> bool:
        is_sampled_or_scored = (
            chunk.stop == len(chunk.row) or chunk.row.group.scores_prompt for chunk in self.prefills
        )
        return bool(self.batch) or any(is_sampled_or_scored)

    @property
    def has_tokens(self) -> bool:
        return bool(self.batch or self.prefills)
