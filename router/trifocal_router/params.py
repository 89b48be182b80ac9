"""The settings that say how a request generates."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import MAX_CHOICES, MAX_TOP_LOGPROBS
from trifocal_router.structured.formats import Format

MAX_BEAM_WIDTH = 32
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True)
class Params:
    """How to generate. None means unset: the checkpoint's default if `with_defaults` is used, and otherwise off."""

    max_tokens: int | None = None  # unset: all the room that there is
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    best_of: int | None = None  # generate this many, and keep the `n` likeliest
    beam_width: int | None = None
    length_penalty: float = 1.0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    format: Format | None = None
    # Where the dialects differ.
    keep_stop_text: bool = False
    processed_logprobs: bool = False
    frequency_counts_prompt: bool = False

    def __post_init__(self) -> None:
        # Python callers pass NumPy's numbers and worse. Only plain ones go on, so that no later stage can trip.
        plain: dict[str, Any] = {
            flag: bool(getattr(self, flag))
            for flag in ("prompt_logprobs", "processed_logprobs", "frequency_counts_prompt")
        }
        plain |= {
            name: checked_number(name, value, kind, low, high)
            for name, kind, low, high in _RANGES
            if (value := getattr(self, name)) is not None
        }
        plain["stop_token_ids"] = tuple(
            checked_number("stop_token_ids", id_, int, 0, math.inf) for id_ in self.stop_token_ids
        )
        plain["logit_bias"] = {
            checked_number("logit_bias", id_, int, 0, math.inf): checked_number("logit_bias", bias, float, -100, 100)
            for id_, bias in self.logit_bias.items()
        }
        self.__dict__.update(plain)
        for name in "top_p", "typical_p", "repetition_penalty":
            if getattr(self, name) == 0:
                raise InvalidRequestError(f"`{name}` must be greater than 0")
        if not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise InvalidRequestError(f"each of `stop` must be a string of at most {MAX_STOP_LENGTH} characters")
        for smaller, larger in ("min_tokens", "max_tokens"), ("n", "beam_width"), ("n", "best_of"):
            if (limit := getattr(self, larger)) is not None and (value := getattr(self, smaller)) > limit:
                raise InvalidRequestError(f"`{smaller}` ({value}) must not exceed `{larger}` ({limit})")

    @property
    def rows(self) -> int:
        return self.beam_width or self.best_of or self.n

    @property
    def is_sampled(self) -> bool:
        return not self.beam_width and (self.temperature is None or self.temperature >= 1e-5)

    def check_streamable(self) -> None:
        if not self.beam_width and self.rows > self.n:
            raise InvalidRequestError("`best_of` greater than `n` cannot be streamed")

    def with_defaults(self, generation_config: Mapping[str, Any]) -> "Params":
        """Fill what is unset from a checkpoint's generation_config.json.

        Temperature, top-k and top-p go together: Qwen2-VL ships `top_k: 1`, which would undo a user's temperature.
        """
        names = ["min_p", "typical_p", "repetition_penalty"]
        if self.temperature is None and self.top_k is None and self.top_p is None:
            names += ["temperature", "top_k", "top_p"]
        defaults = {**generation_config, **({"temperature": 0} if generation_config.get("do_sample") is False else {})}
        return replace(
            self, **{name: defaults[name] for name in names if getattr(self, name) is None and name in defaults}
        )


_RANGES: list[tuple[str, type, float, float]] = [
    ("max_tokens", int, 1, math.inf),
    ("min_tokens", int, 0, math.inf),
    ("temperature", float, 0, math.inf),
    ("top_k", int, -1, math.inf),
    ("top_p", float, 0, 1),
    ("min_p", float, 0, 1),
    ("typical_p", float, 0, 1),
    ("repetition_penalty", float, 0, math.inf),
    ("frequency_penalty", float, -2, 2),
    ("presence_penalty", float, -2, 2),
    ("seed", int, -(2**63), 2**64 - 1),
    ("beam_width", int, 1, MAX_BEAM_WIDTH),
    ("n", int, 1, MAX_CHOICES),
    ("best_of", int, 1, MAX_CHOICES),
    ("length_penalty", float, -10, 10),
    ("top_logprobs", int, 0, MAX_TOP_LOGPROBS),
]


def scores_prompt(prompt_logprobs: int | None) -> bool:
    """Reads vLLM's parameter of that name."""
    if prompt_logprobs:
        raise InvalidRequestError("`prompt_logprobs` can only be 0, which scores the prompt's own tokens")
    return prompt_logprobs is not None


def checked_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    if isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if low <= (number := kind(value)) <= high and number != math.inf:
                return number
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise InvalidRequestError(
        f"`{name}` must be {'an integer' if kind is int else 'a number'} {bounds}. Given: {value!r}"
    )
