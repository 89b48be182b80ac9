"""One sequence of tokens: a choice or a beam of a request."""

from dataclasses import dataclass, field

import numpy as np

from trifocal_kernels.operands import NO_STATE
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.speculation.guesser import Guesser
from trifocal_shard.state.group import ImageSpan, RowGroup
from trifocal_shard.state.matcher import Matcher


@dataclass(eq=False, slots=True)
class Row:
    """A prompt and the tokens generated after it.

    A running row has computed all its tokens but the newest. Between a step's launch and its commit, that token is
    pending: only the device has it, and the row does not count it yet. The row's pages and settings are in its slot of
    the `SlotTable`.
    """

    group: RowGroup
    slot: int
    choice: int = 0
    generated: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose keys and values are in the KV cache, or will be after the launched steps
    page_count: int = 0
    reserved: int = 0  # tokens up to which it is known to need no new page, nor a copy of a shared one
    state: int = NO_STATE  # of the recurrent layers, if the model has any
    # The states that a planned step stores for the prefix cache, by how many of the row's tokens each stands for.
    snapshots: dict[int, int] = field(default_factory=dict)
    prompt_snapshots: dict[bytes, None] = field(default_factory=dict)  # the keys of those in its prompt, in order
    answer_snapshot: bytes = b""  # the key of the latest one that it has left while running
    branch_point: int = 0  # where it parts from the pages in the prefix cache, which may have no snapshot there
    prefix_keys: list[bytes] = field(default_factory=list)  # of its full pages, as far as they have been needed
    matcher: Matcher | None = None  # where in the request's thought and grammar the generated tokens have led
    guesser: Guesser | None = None  # which the drafter makes when it first looks at the row
    beam_tokens: list[pb.Token] = field(default_factory=list)  # under beam search, `generated` in full
    beam_logprob: float = 0.0
    is_released: bool = False  # a step that was launched before may still name the row

    def __len__(self) -> int:
        return len(self.group.prompt) + len(self.generated)

    @property
    def tokens_left(self) -> int:
        """How many more tokens the row may generate."""
        return self.group.max_new_tokens - len(self.generated)

    def append(self, token_id: int) -> None:
        """Give the row its next token, which its penalties and its grammar see from then on."""
        self.generated.append(token_id)
        if self.matcher:
            self.matcher.consume_token(token_id)

    def token_ids(self, start: int, stop: int) -> np.ndarray:  # [stop - start]
        prompt = self.group.prompt
        generated = self.generated[max(0, start - len(prompt)) : max(0, stop - len(prompt))]
        return np.concatenate([prompt[start:stop], np.array(generated, np.int32)])

    def position_ids(self, start: int, stop: int) -> np.ndarray:  # [3, stop - start]
        """Return the M-RoPE positions of these tokens. A generated token has the same on all three axes."""
        group = self.group
        prompt_length = len(group.prompt)
        generated_indexes = np.arange(max(start, prompt_length), stop, dtype=np.int32) - prompt_length
        generated = np.broadcast_to(group.first_generated_position + generated_indexes, (3, len(generated_indexes)))
        return np.concatenate([group.position_ids[:, start:stop], generated], axis=1)

    def images_ahead(self) -> list[ImageSpan]:
        """Return the images that still have tokens to compute."""
        return [span for span in self.group.images if span.token_indexes[-1] >= self.computed]

    def copy_to(self, slot: int) -> "Row":
        return Row(
            group=self.group,
            slot=slot,
            choice=self.choice,
            generated=self.generated.copy(),
            computed=self.computed,
            page_count=self.page_count,
            state=self.state,
            prompt_snapshots=self.prompt_snapshots.copy(),
            prefix_keys=self.prefix_keys.copy(),
            matcher=self.matcher.deep_copy() if self.matcher else None,
            beam_tokens=self.beam_tokens.copy(),
            beam_logprob=self.beam_logprob,
        )
