"""One request's life in the router: what is sent to the shard, and what the client reads."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_router.intake.prompt import Prompt
from trifocal_router.params import Params
from trifocal_router.telemetry import metrics
from trifocal_router.telemetry.timeline import Timeline
from trifocal_router.text.stream import TextStream
from trifocal_router.text.tokenizer import Tokenizer
from trifocal_telemetry.tracing import traceparent_of

Finish = Literal["length", "stop_token", "stop_string"]
_FINISHES: dict[int, Finish] = {pb.FINISH_LENGTH: "length", pb.FINISH_STOP_TOKEN: "stop_token"}
_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps a request's choices away from the seeds that people pick


def plain_finish(finish: Finish | None) -> str | None:
    """As OpenAI and vLLM report it."""
    return finish and ("length" if finish == "length" else "stop")


@dataclass(frozen=True, slots=True)
class Token:
    choice: int
    id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place
    text: str  # what it adds to the answer
    finish: Finish | None


@dataclass
class Choice:
    index: int
    seed: int  # alone, it gives this choice again
    stream: TextStream
    tokens: list[Token] = field(default_factory=list)

    @property
    def finish(self) -> Finish | None:
        return self.tokens[-1].finish if self.tokens else None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def logprob(self) -> float:
        return sum(token.logprob for token in self.tokens)


class Generation:
    """Iterate over it for tokens as they come, or await `result`."""

    def __init__(
        self,
        prompt: Prompt,
        params: Params,
        tokenizer: Tokenizer,
        eos_token_ids: Sequence[int],
        timeline: Timeline | None = None,
        grammar: str = "",
    ) -> None:
        self.prompt, self.params, self.tokenizer, self.timeline = prompt, params, tokenizer, timeline or Timeline()
        # A control token may be left out of the text, where a stop string that spells it would never be found.
        self._spelled_stops = {tokenizer.control_ids[stop] for stop in params.stop if stop in tokenizer.control_ids}
        self._stop_token_ids = sorted(
            {*params.stop_token_ids, *self._spelled_stops, *(() if params.ignore_eos else eos_token_ids)}
        )
        seed = secrets.randbits(53) if params.seed is None else params.seed
        self.choices = [
            Choice(index, (seed + index * _SEED_STRIDE) % 2**64, TextStream(params.stop, params.keep_stop_text))
            for index in range(params.n if params.beam_width else params.rows)
        ]
        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[float] = []
        self.grammar, self.images_encoded = grammar, 0
        self.order_key = 0  # given by the scheduler, once
        self.ended = False
        self.on_end: Callable[[], None] = lambda: None
        self.error: Exception | None = None
        self._unread: deque[Token] = deque()
        self._changed = asyncio.Event()

    # The scheduler's side.

    def pages_to_start(self, page_size: int) -> int:
        open_choices = [choice for choice in self.choices if not choice.finish]
        generated = sum(len(choice.tokens) for choice in open_choices)
        return (len(self.prompt) + generated) // page_size + (self.params.beam_width or len(open_choices))

    def message(self, request_id: int) -> pb.NewRequest:
        """The request for the shard, with what it has generated so far."""
        params, prompt = self.params, self.prompt
        message = pb.NewRequest(
            id=request_id,
            order_key=self.order_key,
            prompt=prompt.token_ids.tobytes(),
            position_ids=prompt.position_ids.tobytes(),
            sampling=_sampling(params),
            max_new_tokens=params.max_tokens or 0,
            min_new_tokens=params.min_tokens,
            stop_token_ids=self._stop_token_ids,
            choices=[
                pb.Choice(index=c.index, seed=c.seed, generated=c.token_ids) for c in self.choices if not c.finish
            ],
            beam_search=pb.BeamSearch(width=params.beam_width or 0, length_penalty=params.length_penalty),
            prompt_logprobs=params.prompt_logprobs and self.cached_tokens is None,
            grammar=self.grammar,
            traceparent=traceparent_of(self.timeline.span),
        )
        for start, image in prompt.images:
            indexes = (start + np.flatnonzero(image.embedded)).astype(np.int32)
            message.images.add(digest=image.digest, shape=image.pixels.shape, token_indexes=indexes.tobytes())
        return message

    def note_prompt(self, done: pb.StepReply.PromptDone) -> None:
        if done.images_encoded:
            self.timeline.note_vision(done)
        self.timeline.enter("decode")
        if self.cached_tokens is None:  # a resumed request finishes its prompt again
            self.cached_tokens, self.prompt_logprobs = done.cached_tokens, list(done.logprobs)
            self.images_encoded = done.images_encoded
            metrics.count_prompt(len(self.prompt), len(self.prompt.images), done)

    def add(self, message: pb.Token) -> Finish | None:
        """Take a token from the shard, and say how it ends its choice, if it does."""
        choice, params = self.choices[message.choice], self.params
        if choice.finish:  # the shard has yet to hear of the stop string
            return None
        finish = _FINISHES.get(message.finish)
        hidden = params.skip_special_tokens and message.id in self.tokenizer.special_ids
        hidden |= finish == "stop_token" and not params.keep_stop_text
        data = b"" if hidden else self.tokenizer.token_bytes(message.id)
        if self.prompt.supplies_space and not choice.tokens and not self.grammar:
            data = data.removeprefix(b" ")
        text = choice.stream.add(data, may_stop=len(choice.tokens) >= params.min_tokens)
        if choice.stream.stopped:
            finish = "stop_string"
        elif finish:
            text += choice.stream.flush()
            finish = "stop_string" if message.id in self._spelled_stops else finish
        top = list(zip(message.top_ids, message.top_logprobs, strict=True))
        choice.tokens.append(Token(choice.index, message.id, message.logprob, top, text, finish))
        self.timeline.note_token(choice.index, is_streamed=not params.beam_width)
        self._unread.append(choice.tokens[-1])
        self._changed.set()
        if finish and all(other.finish for other in self.choices):
            self.end()
        return finish

    # Either side.

    def end(self, error: Exception | None = None) -> None:
        """If the shard is still at work on the request, this cancels it."""
        if not self.ended:
            self.ended, self.error = True, error
            self._changed.set()
            self.on_end()
            self.on_end = lambda: None  # drop the cycle through the engine, so that the pixels are freed at once

    # The client's side.

    async def __aiter__(self) -> AsyncIterator[Token]:
        while self._unread or not self.ended:
            while self._unread:
                yield self._unread.popleft()
            if not self.ended:
                self._changed.clear()
                await self._changed.wait()
        if self.error:
            raise self.error

    async def result(self) -> list[Choice]:
        """The ranked choices, once all have ended. Cancelling this cancels the request."""
        try:
            async for _ in self:
                pass
        finally:
            self.end()
        return self.ranked()

    @property
    def generated_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def scored_prompt(self) -> list[tuple[int, float | None]]:
        """Each token's id, and its log-probability if they were asked for. The first has none."""
        return list(zip_longest(self.prompt.token_ids.tolist(), [None, *self.prompt_logprobs]))

    def ranked(self) -> list[Choice]:
        """All the choices, best first under beam search or `best_of`."""
        if (self.params.best_of or 0) > self.params.n and not self.params.beam_width:
            return sorted(self.choices, key=lambda choice: -choice.logprob / len(choice.tokens))
        return self.choices


def _sampling(params: Params) -> pb.Sampling:
    def unless_one(value: float | None) -> float | None:
        return None if value == 1 else value

    # Qwen2-VL's default is to draw from the one likeliest token, which needs no search for a cutoff.
    is_drawn = params.is_sampled and (params.top_k != 1 or params.processed_logprobs)
    return pb.Sampling(
        temperature=(params.temperature or 1.0) if is_drawn else 0.0,
        top_k=min(max(params.top_k or 0, 0), 2**31),
        top_p=unless_one(params.top_p),
        min_p=params.min_p or 0.0,
        typical_p=unless_one(params.typical_p),
        repetition_penalty=unless_one(params.repetition_penalty),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias,
        top_logprobs=params.top_logprobs,
        processed_logprobs=params.processed_logprobs,
        frequency_counts_prompt=params.frequency_counts_prompt,
    )
