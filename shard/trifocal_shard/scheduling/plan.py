"""What one step computes: all that passes from planning to the launch and the commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trifocal_shard.cache.encoder_cache import EncoderJob
from trifocal_shard.cache.kv_cache import PageCopy
from trifocal_shard.state.batch import VlmBatch
from trifocal_shard.state.group import ImageSpan
from trifocal_shard.state.row import Row


class ImageTokens(NamedTuple):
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

    def image_parts(self) -> list[ImageTokens]:
        parts = []
        for span in self.row.group.images:
            first, end = span.token_indexes.searchsorted([self.start, self.stop]).tolist()
            if first < end:
                parts.append(ImageTokens(span, slice(first, end)))
        return parts


class Sample(NamedTuple):
    """One token to choose."""

    row: Row
    logits_index: int  # among the step's tokens, of the one whose logits it is chosen from
    seed: int
    generated: int  # how many of the row's generated tokens come before it
    draft: Sequence[int]  # the last of those, if they are drafted and so not in the row


class EncoderWork(NamedTuple):
    job: EncoderJob
    flops: float


@dataclass
class StepPlan:
    """What one step computes, with its pages reserved. Its tokens and samples stand in the order of `chunks`."""

    batch: VlmBatch
    decodes: list[Chunk]  # one for each row of the batch
    prefills: list[Chunk] = field(default_factory=list)  # of prefilling rows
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
        step_tokens = 0
        for chunk in self.chunks:
            group = chunk.row.group
            step_tokens += chunk.stop - chunk.start
            # The first sample follows the last token before the draft, and each drafted token adds one.
            logits_index = step_tokens - len(chunk.draft) - 1
            generated = chunk.stop - len(chunk.draft) - len(group.prompt)
            for choice in chunk.choices:
                for drafted in range(1 + len(chunk.draft)):
                    sample = Sample(
                        row=chunk.row,
                        logits_index=logits_index + drafted,
                        seed=group.choices[choice].seed,
                        generated=generated + drafted,
                        draft=chunk.draft[:drafted],
                    )
                    samples.append(sample)
        return samples
