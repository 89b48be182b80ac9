"""The Python API's settings, under vLLM's names. Both kinds are checked when they are made.

The fields are written out, since they are a public signature that editors show. Their ranges are those of `Params`.
"""

from dataclasses import asdict, dataclass
from typing import Any

from trifocal_router.params import Params, wants_prompt_logprobs
from trifocal_router.structured.formats import Format


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. What is None takes the value in the checkpoint's generation_config.json, or else is off."""

    n: int = 1
    best_of: int | None = None
    max_tokens: int | None = 16  # None for all the room that there is
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # report each token's log-probability, and those of this many likeliest tokens
    prompt_logprobs: int | None = None  # 0 reports those of the prompt's own tokens
    response_format: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        translate(self)


@dataclass
class BeamSearchParams:
    """How to search with beams. All `beam_width` of them are returned, the best first."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # has no effect: beams are ranked by the model's own log-probabilities
    length_penalty: float = 1.0
    repetition_penalty: float | None = None
    stop_token_ids: list[int] | None = None
    skip_special_tokens: bool = True
    response_format: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        translate(self)


def translate(params: SamplingParams | BeamSearchParams) -> Params:
    """Return the settings as the router's `Params`, which checks them. Fields go by name, except those below."""
    fields = asdict(params)
    fields["format"] = Format.read(fields.pop("response_format"), "response_format")
    if isinstance(params, BeamSearchParams):
        fields["n"] = params.beam_width
    else:
        fields["prompt_logprobs"] = wants_prompt_logprobs(params.prompt_logprobs)
        fields["top_logprobs"] = fields.pop("logprobs")
        fields["keep_stop_text"] = fields.pop("include_stop_str_in_output")
        fields["stop"] = [params.stop] if isinstance(params.stop, str) else params.stop
    return Params.from_given(fields)
