"""A request as the shard holds it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trifocal_kernels.operands import NO_ADAPTER
from trifocal_kernels.timestamp import Timestamp
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.sampling.output import SamplerOutput
from trifocal_shard.state.bad_words import BadWords


@dataclass(frozen=True)
class ImageSpan:
    """An image or a video of a prompt, and the tokens that take its embeddings."""

    digest: bytes
    shape: tuple[int, ...]  # of its pixels
    token_indexes: np.ndarray  # [image tokens], ascending
    adapter: int = NO_ADAPTER  # with which the tower encodes it. The digest differs with this too.


class EncodingTime(NamedTuple):
    """When the vision tower worked on an image."""

    start: Timestamp
    end: Timestamp


class OpenChoice(NamedTuple):
    seed: int
    generated: list[int]  # before a preemption or a crash


class FinishedBeam(NamedTuple):
    score: float
    tokens: list[pb.Token]


class RowGroup:
    """What the rows of one request share: the prompt, the settings, and the request's place in the order.

    A group is admitted and preempted whole. One row computes its prompt, and the others fork from that row.
    """

    def __init__(self, message: pb.NewRequest) -> None:
        self.id = message.id
        self.order_key = (message.order_key, message.id)  # equal keys go by arrival, as in the router
        self.caller = message.caller
        self.cache_salt = message.cache_salt
        self.adapter = _adapter_of(message)

        self.prompt = np.frombuffer(message.prompt, np.int32)
        self.position_ids = np.frombuffer(message.position_ids, np.int32).reshape(3, -1)  # M-RoPE: [3, prompt]
        # Generated tokens go on from the prompt's highest position, which after an image is not its length.
        self.first_generated_position = int(self.position_ids.max()) + 1
        self.images = [
            ImageSpan(
                image.digest, tuple(image.shape), np.frombuffer(image.token_indexes, np.int32), _adapter_of(image)
            )
            for image in message.images
        ]

        # A part of a message keeps the whole call in memory, pixels included, so this one is copied.
        self.sampling = pb.Sampling()
        self.sampling.CopyFrom(message.sampling)
        sampling = self.sampling
        self.top_logprobs = sampling.top_logprobs
        self.has_penalty = bool(sampling.repetition_penalty or sampling.frequency_penalty or sampling.presence_penalty)
        self.has_grammar = bool(message.grammar_id)
        self.has_matcher = self.has_grammar or message.HasField("thinking")
        self.biased_token_ids = np.frombuffer(message.sampling.logit_bias.token_ids, np.int32)
        self.biases = np.frombuffer(message.sampling.logit_bias.biases, np.float32)
        self.dense_biases: Tensor | None = None  # [vocabulary], which the sampler makes of many biases
        bans = message.sampling.bans
        self.has_bans = message.sampling.HasField("bans")
        self.allowed_token_ids = np.frombuffer(bans.allowed_token_ids, np.int32)  # empty for all
        self.bad_words = BadWords(np.frombuffer(word, np.int32).tolist() for word in bans.bad_words)
        self.banned_mask: Tensor | None = None  # [vocabulary], which the sampler makes of those two
        self.max_new_tokens = message.max_new_tokens
        self.min_new_tokens = message.min_new_tokens
        self.stop_token_ids = frozenset(message.stop_token_ids)
        self.choices = {choice.index: OpenChoice(choice.seed, list(choice.generated)) for choice in message.choices}

        self.beam_width = message.beam_search.width  # 0 without beam search
        self.length_penalty = message.beam_search.length_penalty
        self.finished_beams: list[FinishedBeam] = []  # best first

        self.max_draft_tokens = (
            message.max_draft_tokens if message.HasField("max_draft_tokens") else self.max_new_tokens
        )
        self.may_draft = self.max_draft_tokens > 0 and not self.beam_width
        self.has_drafted_in_grammar = False  # and so grown its lexer by more than the answer has
        self.draft_texts = {
            pb.DRAFT_SOURCE_PREDICTION: message.draft_sources.prediction,
            pb.DRAFT_SOURCE_TEXT_LAYER: message.draft_sources.text_layer,
        }

        # What is reported when the prompt is done.
        self.is_prompt_done = False
        self.cached_tokens = 0
        self.encoding_times: list[EncodingTime] = []  # of the images that were not cached
        self.scores_prompt = message.HasField("prompt_logprobs")  # until it is done
        self.prompt_top_logprobs = message.prompt_logprobs
        self.prompt_scores: list[SamplerOutput] = []  # on the host, as far as the prompt has been computed

        self.row_count = 0

    @property
    def beam_candidates(self) -> int:
        """How many tokens each beam proposes: enough to go on, even if its likeliest ones are the stop tokens."""
        return self.beam_width * max(2, 1 + len(self.stop_token_ids))

    @property
    def bias_count(self) -> int:
        return len(self.biases)

    @cached_property
    def prompt_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The prompt's distinct tokens, and how often the frequency penalty counts each."""
        token_ids, counts = np.unique(self.prompt, return_counts=True)
        return token_ids, counts * self.sampling.frequency_counts_prompt

    def finish_after(self, token_id: int, count: int) -> pb.Finish.ValueType:
        """Return why, if at all, a row ends when this is its `count`-th generated token."""
        if token_id in self.stop_token_ids:
            return pb.FINISH_STOP_TOKEN
        if count >= self.max_new_tokens:
            return pb.FINISH_LENGTH
        return pb.FINISH_NONE


def _adapter_of(message: pb.NewRequest | pb.Image) -> int:
    return message.adapter if message.HasField("adapter") else NO_ADAPTER
