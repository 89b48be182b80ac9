"""TGI's request body, with its rules and its wording."""

import re
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from trifocal_router.api.fields import Items
from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import Options
from trifocal_router.params import MAX_BEAM_WIDTH, Params
from trifocal_router.request import ImageItem, RawPrompt, Request
from trifocal_router.structured.formats import Format

_IMAGE = re.compile(r"!\[\]\(((?:data|https?):[^)]*)(?:\)|$)")


class Parameters(BaseModel):
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_new_tokens: int | None = None
    stop: Items[str] | None = None
    truncate: int | None = None
    best_of: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int | None = None
    grammar: dict[str, Any] | None = None
    max_pixels: int | None = Field(default=None, ge=1)
    watermark: bool = False

    @property
    def is_sampled(self) -> bool:
        truncated = any(value is not None for value in (self.top_k, self.top_p, self.typical_p))
        return self.do_sample or truncated or self.temperature not in (None, 1)

    @property
    def is_beam_search(self) -> bool:
        return self.num_beams not in (None, 1)

    def check(self, options: Options, streamed: bool) -> None:
        for name in "temperature", "repetition_penalty", "top_k", "max_new_tokens", "truncate":
            _require(getattr(self, name) is None or getattr(self, name) > 0, f"`{name}` must be strictly positive")
        for name in "top_p", "typical_p":
            _require(getattr(self, name) is None or 0 < getattr(self, name) < 1, f"`{name}` must be > 0.0 and < 1.0")
        _require(-2 <= (self.frequency_penalty or 0) <= 2, "`frequency_penalty` must be >= -2.0 and <= 2.0")
        limit = options.max_top_n_tokens
        _require(
            0 <= (self.top_n_tokens or 0) <= limit,
            f"`top_n_tokens` must be >= 0 and <= {limit}. Given: {self.top_n_tokens} (--max-top-n-tokens)",
        )
        limit = options.max_best_of
        _require(
            limit > 1 or (self.best_of or 1) == 1,
            "`best_of` != 1 is not allowed for this endpoint (--max-best-of)",
        )
        _require(
            0 <= (self.best_of or 0) <= limit,
            f"`best_of` must be > 0 and <= {limit}. Given: {self.best_of} (--max-best-of)",
        )
        if (self.best_of or 1) > 1:
            _require(self.is_sampled, "you must use sampling when `best_of` is > 1")
            _require(not streamed, "`best_of` != 1 is not supported when streaming tokens")
            _require(self.seed is None, "`seed` must not be set when `best_of` > 1")
        if self.is_beam_search:
            _require(
                0 < (self.num_beams or 0) <= MAX_BEAM_WIDTH,
                f"`num_beams` must be > 0 and <= {MAX_BEAM_WIDTH}. Given: {self.num_beams}",
            )
            _require(not self.is_sampled, "`num_beams` > 1 cannot be combined with sampling")
        _require(
            not (streamed and self.decoder_input_details),
            "`decoder_input_details` == true is not supported when streaming tokens",
        )
        _require(not self.watermark, "`watermark` is not supported")


class GenerateBody(BaseModel):
    inputs: str
    # As in TGI, a body with no `parameters` samples, while `{}` is greedy.
    parameters: Parameters = Field(default_factory=lambda: Parameters(do_sample=True))

    def to_request(self, image_marker: str, options: Options, streamed: bool) -> Request:
        given = self.parameters
        given.check(options, streamed)
        _require(bool(self.inputs), "`inputs` cannot be empty")
        beam_width = given.num_beams if given.is_beam_search else None
        params = Params(
            max_tokens=given.max_new_tokens,
            temperature=given.temperature if given.is_sampled else 0,
            top_k=given.top_k,
            top_p=given.top_p,
            typical_p=given.typical_p,
            repetition_penalty=given.repetition_penalty,
            frequency_penalty=given.frequency_penalty or 0,
            seed=given.seed,
            n=beam_width or 1,
            best_of=None if beam_width else given.best_of or None,
            beam_width=beam_width,
            length_penalty=1 if given.length_penalty is None else given.length_penalty,
            stop=given.stop or (),
            top_logprobs=given.top_n_tokens or 0,
            prompt_logprobs=given.decoder_input_details and options.prefill_logprobs,
            format=Format.read(given.grammar, "grammar"),
            keep_stop_text=True,
            processed_logprobs=True,
            frequency_counts_prompt=True,
        )
        prompt = markdown_prompt(self.inputs, image_marker)
        return Request(replace(prompt, keep_last=given.truncate, max_pixels=given.max_pixels), params)


class CompatibleBody(GenerateBody):
    stream: bool = False


def markdown_prompt(text: str, image_marker: str) -> RawPrompt:
    pieces = _IMAGE.split(text)
    return RawPrompt(image_marker.join(pieces[::2]), [ImageItem(url) for url in pieces[1::2]])


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message)
