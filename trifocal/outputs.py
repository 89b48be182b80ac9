"""The Python API's results, in vLLM's shapes."""

from dataclasses import dataclass

from trifocal_router.generation import Choice, Generation, plain_finish
from trifocal_router.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # "stop" or "length"; None while a stream goes on


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool
    prompt: str | None  # None for a chat


@dataclass(frozen=True)
class BeamSearchSequence:
    """The generated part only."""

    tokens: list[int]
    cum_logprob: float
    text: str
    finish_reason: str | None


@dataclass(frozen=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first


def request_output(generation: Generation, prompt: str | None, with_logprobs: bool) -> RequestOutput:
    tokenizer, ids = generation.tokenizer, generation.prompt.token_ids.tolist()

    def completion(index: int, choice: Choice) -> CompletionOutput:
        logprobs = [_scored([(t.id, t.logprob), *t.top], tokenizer) for t in choice.tokens] if with_logprobs else None
        return CompletionOutput(
            index, choice.text, choice.token_ids, choice.logprob, logprobs, plain_finish(choice.finish)
        )

    prompt_logprobs = None
    if generation.params.prompt_logprobs:
        prompt_logprobs = [
            None,
            *(_scored([pair], tokenizer) for pair in zip(ids[1:], generation.prompt_logprobs, strict=True)),
        ]
    outputs = [completion(*numbered) for numbered in enumerate(generation.ranked()[: generation.params.n])]
    return RequestOutput(ids, prompt_logprobs, outputs, generation.cached_tokens or 0, generation.ended, prompt)


def beam_search_output(generation: Generation) -> BeamSearchOutput:
    return BeamSearchOutput(
        [BeamSearchSequence(c.token_ids, c.logprob, c.text, plain_finish(c.finish)) for c in generation.choices]
    )


def _scored(pairs: list[tuple[int, float]], tokenizer: Tokenizer) -> dict[int, Logprob]:
    return {id_: Logprob(logprob, tokenizer.token_text(id_)) for id_, logprob in pairs}
