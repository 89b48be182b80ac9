"""The Python API's results, in vLLM's shapes."""

from collections import defaultdict
from dataclasses import dataclass, replace

from trifocal_router.generation import Choice, Generation, plain_finish
from trifocal_router.text.tokenizer import Tokenizer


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


class OutputBuilder:
    """Makes a request's output, again and again as it grows if need be, scoring each token only once.

    It may run beside the engine's thread, which only ever appends to a generation.
    """

    def __init__(self, prompt: str | None, with_logprobs: bool) -> None:
        self._prompt, self._with_logprobs = prompt, with_logprobs
        self._logprobs: defaultdict[int, list[dict[int, Logprob]]] = defaultdict(list)
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    def build(self, generation: Generation, finished: bool = True) -> RequestOutput:
        ids, tokenizer = generation.prompt.token_ids.tolist(), generation.tokenizer
        if generation.params.prompt_logprobs and self._prompt_logprobs is None:
            pairs = zip(ids[1:], generation.prompt_logprobs, strict=True)
            self._prompt_logprobs = [None, *(_scored([pair], tokenizer) for pair in pairs)]
        choices = [
            replace(choice, tokens=choice.tokens.copy()) for choice in generation.ranked()[: generation.params.n]
        ]
        outputs = [self._completion(index, choice, tokenizer) for index, choice in enumerate(choices)]
        return RequestOutput(ids, self._prompt_logprobs, outputs, generation.cached_tokens or 0, finished, self._prompt)

    def _completion(self, index: int, choice: Choice, tokenizer: Tokenizer) -> CompletionOutput:
        logprobs = None
        if self._with_logprobs:
            known = self._logprobs[choice.index]
            known += [
                _scored([(token.id, token.logprob), *token.top], tokenizer) for token in choice.tokens[len(known) :]
            ]
            logprobs = known.copy()
        return CompletionOutput(
            index, choice.text, choice.token_ids, choice.logprob, logprobs, plain_finish(choice.finish)
        )


def beam_search_output(generation: Generation) -> BeamSearchOutput:
    return BeamSearchOutput(
        [BeamSearchSequence(c.token_ids, c.logprob, c.text, plain_finish(c.finish)) for c in generation.choices]
    )


def _scored(pairs: list[tuple[int, float]], tokenizer: Tokenizer) -> dict[int, Logprob]:
    return {id_: Logprob(logprob, tokenizer.token_text(id_)) for id_, logprob in pairs}
