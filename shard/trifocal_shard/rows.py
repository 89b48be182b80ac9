"""A request, and its rows: one for each choice or beam."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from llguidance import LLMatcher

from trifocal_proto import generate_pb2 as pb


@dataclass(frozen=True)
class ImageSpan:
    digest: bytes
    shape: tuple[int, ...]
    token_indexes: np.ndarray


Interval = tuple[Callable[[], float], Callable[[], float]]  # its start and end, each as how many seconds ago


class Request:
    def __init__(self, message: pb.NewRequest, matcher: LLMatcher | None = None) -> None:
        self.id = message.id
        self.prompt = np.frombuffer(message.prompt, np.int32)
        self.position_ids = np.frombuffer(message.position_ids, np.int32).reshape(3, -1)
        self.images = [
            ImageSpan(image.digest, tuple(image.shape), np.frombuffer(image.token_indexes, np.int32))
            for image in message.images
        ]
        # A part of a message keeps the whole call in memory, pixels included, so parts are copied.
        self.sampling = pb.Sampling()
        self.sampling.CopyFrom(message.sampling)
        self.max_new_tokens, self.min_new_tokens = message.max_new_tokens, message.min_new_tokens
        self.stop_token_ids = frozenset(message.stop_token_ids)
        self.prompt_logprobs: list[float] | None = [] if message.prompt_logprobs else None
        self.cached_tokens = 0
        self.encodings: dict[bytes, Interval] = {}  # of the images that were not cached; only ever reported
        self.choices = {choice.index: list(choice.generated) for choice in message.choices}
        self.seeds = {choice.index: choice.seed for choice in message.choices}
        self.beam_width, self.length_penalty = message.beam_search.width, message.beam_search.length_penalty
        self.best_beams: list[tuple[float, list[pb.Token]]] = []  # finished, with their scores
        # One row computes the prompt, and the others fork from it.
        self.rows = [Row(self, matcher=matcher)]
        self.prompt_done = False

    def finish_after(self, token_id: int, count: int) -> pb.Finish.ValueType:
        """Why, if at all, a row ends when this token is its `count`-th."""
        if token_id in self.stop_token_ids:
            return pb.FINISH_STOP_TOKEN
        return pb.FINISH_LENGTH if count >= self.max_new_tokens else pb.FINISH_NONE


@dataclass(eq=False)
class Row:
    request: Request
    choice: int = 0
    generated: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose keys and values are in `pages`
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)  # as far as they have been needed
    counts: Counter[int] | None = None  # of tokens, for penalties; made when first needed
    beam: list[pb.Token] = field(default_factory=list)  # under beam search, the generated tokens in full
    beam_logprob: float = 0.0
    matcher: LLMatcher | None = None  # where in the request's grammar the generated tokens have led

    def __len__(self) -> int:
        return len(self.request.prompt) + len(self.generated)

    def append(self, token_id: int) -> None:
        self.generated.append(token_id)
        if self.counts is not None:
            self.counts[token_id] += 1
        if self.matcher:
            self.matcher.consume_token(token_id)

    def token_ids(self, start: int, stop: int) -> np.ndarray:
        prompt = self.request.prompt
        generated = self.generated[max(0, start - len(prompt)) : max(0, stop - len(prompt))]
        return np.concatenate([prompt[start:stop], np.array(generated, np.int32)])

    def position_ids(self, start: int, stop: int) -> np.ndarray:  # [3, stop - start]
        """Generated tokens go on from the prompt's highest position, which after an image is not its length."""
        prompt = self.request.position_ids
        later = np.arange(max(start, prompt.shape[1]), stop, dtype=np.int32) - prompt.shape[1] + prompt.max() + 1
        return np.concatenate([prompt[:, start:stop], np.broadcast_to(later, (3, len(later)))], axis=1)

    def page_key(self, index: int, page_size: int) -> bytes:
        """Names what a full page holds: a digest of all the tokens and images up to its end."""
        while len(self.page_keys) <= index:
            start = len(self.page_keys) * page_size
            key = hashlib.sha256(self.page_keys[-1] if self.page_keys else bytes(32))
            key.update(self.token_ids(start, start + page_size).tobytes())
            for image in self.request.images:
                if start <= image.token_indexes[0] < start + page_size:
                    key.update(image.digest + image.token_indexes[:1].tobytes())
            self.page_keys.append(key.digest())
        return self.page_keys[index]

    def copy(self) -> "Row":
        return Row(
            self.request,
            self.choice,
            self.generated.copy(),
            self.computed,
            self.pages.copy(),
            self.page_keys.copy(),
            None if self.counts is None else self.counts.copy(),
            self.beam.copy(),
            self.beam_logprob,
            self.matcher and self.matcher.deep_copy(),
        )


@dataclass(frozen=True)
class Chunk:
    """Tokens of a waiting row that one step computes. It may end inside an image."""

    row: Row
    start: int
    stop: int

    def image_parts(self) -> list[tuple[ImageSpan, slice]]:
        """The images in the chunk, each with the rows of its embeddings that the chunk takes."""
        bounds = [(span, span.token_indexes.searchsorted([self.start, self.stop])) for span in self.row.request.images]
        return [(span, slice(int(first), int(end))) for span, (first, end) in bounds if first < end]
