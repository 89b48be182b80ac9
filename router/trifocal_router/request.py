"""The one request type, into which every dialect and the Python API translate."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from PIL import Image

from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.grammar import Format
from trifocal_router.options import MAX_CHOICES, MAX_TOP_LOGPROBS
from trifocal_router.tools import Tools

MAX_BEAM_WIDTH = 32
MAX_STOP_LENGTH = 1024

ImageSource = str | bytes | Path | Image.Image  # a URL or data URI, a file's content, a file or an image


@dataclass(frozen=True)
class Video:
    source: str | bytes | Path | Sequence[Image.Image]  # a file, as for an image; or frames that are sampled already
    fps: float | None = None  # at which to sample the file, or at which the frames were
    max_frames: int | None = None
    times: Sequence[float] | None = None  # of those frames, if known

    def __post_init__(self) -> None:
        for name, kind, low in ("fps", float, 1e-6), ("max_frames", int, 1):
            if (value := getattr(self, name)) is not None:
                self.__dict__[name] = _number(name, value, kind, low, 1e6)


@dataclass(frozen=True)
class RawPrompt:
    """Text that reaches the model as it is: control tokens work, and each image marker stands for an image."""

    text: str
    images: Sequence[ImageSource] = ()
    keep_last: int | None = None  # tokens
    videos: Sequence[Video] = ()
    max_pixels: int | None = None
    token_ids: Sequence[int] | None = None  # in place of the text


@dataclass(frozen=True)
class ChatPrompt:
    """Messages for the chat template, in which a part of the type `image` or `video` stands for the next of those."""

    messages: list[dict[str, Any]]
    images: Sequence[ImageSource] = ()
    videos: Sequence[Video] = ()
    max_pixels: int | None = None
    low_detail: frozenset[int] = frozenset()  # indexes of images
    tools: Tools | None = None
    continues: bool = False  # the answer goes on from the last message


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
            name: _number(name, value, kind, low, high)
            for name, kind, low, high in _RANGES
            if (value := getattr(self, name)) is not None
        }
        plain["stop_token_ids"] = tuple(_number("stop_token_ids", id_, int, 0, math.inf) for id_ in self.stop_token_ids)
        plain["logit_bias"] = {
            _number("logit_bias", id_, int, 0, math.inf): _number("logit_bias", bias, float, -100, 100)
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


def _number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    if isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if low <= (number := kind(value)) <= high and number != math.inf:
                return number
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise InvalidRequestError(
        f"`{name}` must be {'an integer' if kind is int else 'a number'} {bounds}. Given: {value!r}"
    )


@dataclass(frozen=True)
class Request:
    prompt: RawPrompt | ChatPrompt
    params: Params
