"""What one step computes: all that passes from planning to the launch and the commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trifocal_shard.cache.encoder_cache import EncoderJob
from trifocal_shard.cache.kv_cache import PageCopy
from trifocal_shard.state.batch import VlmBatch
from trifocal_shard.state.group import ImageSpan
from trifocal_shard.state.row import Row


class ImagePart(NamedTuple):
    span: ImageSpan
    tokens: slice  # which of the image's own tokens


class Chunk(NamedTuple):
    """The tokens that one row brings to a step, and the samples that it wants.

    | The row is               | Its tokens                             | Its samples                         |
    | inside its prompt        | any run, which may end inside an image | none                                |
    | at the end of its prompt | the rest of the prompt                 | one for each choice that it becomes |
    | running                  | its newest token, and then its draft   | one after each of those             |
    """

    row: Row
    start: int
    stop: int
    choices: Sequence[int]  # for which to sample
    draft: Sequence[int] = ()  # a guess at the row's next tokens; `stop` counts them

    @property
    def sample_count(self) -> int:
        return len(self.choices) * (1 + len(self.draft))

    def image_parts(self) -> list[ImagePart]:
        parts = []
        for span in self.row.group.images:
            first, end = span.token_indexes.searchsorted([self.start, self.stop]).tolist()
            if first < end:
                parts.append(ImagePart(span, slice(first, end)))
        return parts


class Sample(NamedTuple):
    """One token to choose."""

    row: Row
    after: int  # the token whose logits it is chosen from, as an index among the step's tokens
    seed: int
    generated: int  # how many of the row's generated tokens come before it
    draft: Sequence[int]  # the last of those, if they are drafted and so not in the row


class EncoderWork(NamedTuple):
    job: EncoderJob
    flops: float
    ends_job: bool


@dataclass
class StepPlan:
    """The pages of all its chunks are reserved. The step's tokens and samples stand in the order of `chunks`."""

    batch: VlmBatch
    decodes: list[Chunk]  # one for each row of the batch
    prefills: list[Chunk] = field(default_factory=list)  # of waiting rows
    page_copies: list[PageCopy] = field(default_factory=list)  # to make before the forward pass
    encoder_work: list[EncoderWork] = field(default_factory=list)  # likewise
    prefill_flops: float = 0  # of the decoder
    # Under overlap scheduling, each row's newest token is still on the device, and not in the batch's `input_ids`.
    # This then says which sample of the step before it is.
    pending_samples: list[int] | None = None

    @property
    def chunks(self) -> list[Chunk]:
        return self.decodes + self.prefills

    def samples(self) -> list[Sample]:
        samples = []
        tokens = 0
        for row, start, stop, choices, draft in self.chunks:
            tokens += stop - start
            first_index = stop - len(draft) - len(row.group.prompt)
            first_after = tokens - len(draft) - 1
            for choice in choices:
                seed = row.group.choices[choice].seed
                for offset in range(1 + len(draft)):
                    samples.append(Sample(row, first_after + offset, seed, first_index + offset, draft[:offset]))
        return samples
