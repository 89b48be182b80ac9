"""TGI's request body, with its rules and its wording, and its translation into a `Request`."""

import re
from dataclasses import replace
from typing import Any

from pydantic import Field

from trifocal_router.api.fields import ADAPTER_FIELDS, CallerFields, Items, check_repeats, sampling_fields
from trifocal_router.errors import InvalidRequestError
from trifocal_router.media_settings import MediaSettings, PixelLimits
from trifocal_router.options import Options
from trifocal_router.params import MAX_BEAM_WIDTH, Params
from trifocal_router.request import ImageItem, RawPrompt, Request, salt_digest
from trifocal_router.structured.formats import Format
from trifocal_router.unknown_fields import log_unknown_fields

_MARKDOWN_IMAGE = re.compile(r"!\[\]\((?=(?:data|https?):)")  # up to its URL

# The fields of `Params` that TGI has, by its names for them.
_SAME_NAMES = [
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
    "repetition_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "best_of",
    "length_penalty",
]
_OTHER_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "beam_width", "top_n_tokens": "top_logprobs"}
_SAMPLING_NAMES = {name: name for name in _SAME_NAMES} | _OTHER_NAMES
_SamplingFields: Any = sampling_fields(_SAMPLING_NAMES)


class Parameters(_SamplingFields):
    kept = ADAPTER_FIELDS

    stop: Items[str] | None = None
    do_sample: bool = False
    truncate: int | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    grammar: dict[str, Any] | None = None
    min_pixels: int | None = Field(default=None, ge=1)
    max_pixels: int | None = Field(default=None, ge=1)
    cache_salt: str | None = None
    adapter_id: str | None = None
    watermark: bool = False

    @property
    def is_sampled(self) -> bool:
        """Whether tokens are drawn at random. In TGI, any setting that shapes the distribution implies it."""
        has_cutoff = any(value is not None for value in (self.top_k, self.top_p, self.typical_p))
        return self.do_sample or has_cutoff or self.temperature not in (None, 1)

    @property
    def is_beam_search(self) -> bool:
        return self.num_beams not in (None, 1)

    def check(self, options: Options, streamed: bool) -> None:
        """Refuse what TGI refuses, in its words. Its ranges are narrower than those that `Params` checks later."""
        self._check_ranges(options.max_top_n_tokens)
        self._check_best_of(options.max_best_of, streamed)
        if self.is_beam_search:
            _require(
                0 < self.num_beams <= MAX_BEAM_WIDTH,
                f"`num_beams` must be > 0 and <= {MAX_BEAM_WIDTH}. Given: {self.num_beams}",
            )
            _require(not self.is_sampled, "`num_beams` > 1 cannot be combined with sampling")
        if streamed:
            _require(
                not self.decoder_input_details, "`decoder_input_details` == true is not supported when streaming tokens"
            )
        _require(not self.watermark, "`watermark` is not supported")

    def to_params(self, options: Options) -> Params:
        """Translate the parameters. The checkpoint's generation_config.json has no say, as in TGI."""
        fields = {name: getattr(self, tgi_name) for tgi_name, name in _SAMPLING_NAMES.items()}
        if not self.is_sampled:
            fields["temperature"] = 0
        if self.is_beam_search:
            fields["n"] = self.num_beams  # the other beams are reported in the details
            fields["best_of"] = None
        else:
            fields["beam_width"] = None
            fields["best_of"] = self.best_of or None
        fields["prompt_logprobs"] = 0 if self.decoder_input_details and options.prefill_logprobs else None
        fields["format"] = Format.read(self.grammar, "grammar")
        fields["keep_stop_text"] = True
        fields["processed_logprobs"] = True
        fields["frequency_counts_prompt"] = True
        return Params.from_given(fields)

    def _check_ranges(self, max_top_n_tokens: int) -> None:
        for name in "temperature", "repetition_penalty", "top_k", "max_new_tokens", "truncate":
            value = getattr(self, name)
            _require(value is None or value > 0, f"`{name}` must be strictly positive")
        for name in "top_p", "typical_p":
            value = getattr(self, name)
            _require(value is None or 0 < value < 1, f"`{name}` must be > 0.0 and < 1.0")
        _require(-2 <= (self.frequency_penalty or 0) <= 2, "`frequency_penalty` must be >= -2.0 and <= 2.0")
        _require(
            0 <= (self.top_n_tokens or 0) <= max_top_n_tokens,
            f"`top_n_tokens` must be >= 0 and <= {max_top_n_tokens}. Given: {self.top_n_tokens} (--max-top-n-tokens)",
        )

    def _check_best_of(self, limit: int, streamed: bool) -> None:
        if self.best_of in (None, 0, 1):
            return
        _require(limit > 1, "`best_of` != 1 is not allowed for this endpoint (--max-best-of)")
        _require(
            0 < self.best_of <= limit, f"`best_of` must be > 0 and <= {limit}. Given: {self.best_of} (--max-best-of)"
        )
        _require(self.is_sampled, "you must use sampling when `best_of` is > 1")
        _require(not streamed, "`best_of` != 1 is not supported when streaming tokens")
        _require(self.seed is None, "`seed` must not be set when `best_of` > 1")


class GenerateBody(CallerFields):
    harmless = frozenset({"stream"})  # the route decides

    inputs: str
    # As in TGI, a body with no `parameters` samples, while `{}` is greedy.
    parameters: Parameters = Field(default_factory=lambda: Parameters(do_sample=True))

    def to_request(self, image_marker: str, options: Options, streamed: bool) -> Request:
        self.parameters.check(options, streamed)
        _require(bool(self.inputs), "`inputs` cannot be empty")
        params = self.parameters.to_params(options)
        if self.parameters.return_full_text:
            check_repeats("return_full_text", len(self.inputs), params.rows, options.max_answer_tokens)
        adapter_id = self.parameters.adapter_id
        if adapter_id and not options.adapters:
            log_unknown_fields(type(self.parameters).__name__, ["adapter_id"])
        prompt = replace(self.to_prompt(image_marker, options), keep_last=self.parameters.truncate)
        misplaced = (self.model_extra or {}) | (self.parameters.model_extra or {})
        return Request(prompt, params, model=adapter_id, misplaced_names=misplaced)

    def to_prompt(self, image_marker: str, options: Options) -> RawPrompt:
        """Return the whole prompt, before any truncation."""
        prompt = markdown_prompt(self.inputs, image_marker, options.max_images)
        prompt = replace(prompt, cache_salt=salt_digest(self.cache_salt) + salt_digest(self.parameters.cache_salt))
        return MediaSettings(PixelLimits(self.parameters.min_pixels, self.parameters.max_pixels)).apply(prompt)

    def drop_inputs(self) -> bool:
        self.parameters.grammar = None
        self.parameters.adapter_id = None
        if not self.parameters.return_full_text:
            self.inputs = ""
        return super().drop_inputs() and not self.inputs


class CompatibleBody(GenerateBody):
    """The body of `/`, which says itself whether to stream."""

    stream: bool = False


def markdown_prompt(text: str, image_marker: str, max_images: int) -> RawPrompt:
    """Return a raw prompt in which each `![](URL)` of the text is the model's marker, and its URL an image."""
    pieces = []
    images: list[ImageItem] = []
    position = 0
    while opening := _MARKDOWN_IMAGE.search(text, position):
        _require(len(images) < max_images, f"the request has more images than the limit of {max_images} (--max-images)")
        end = text.find(")", opening.end())  # which is far quicker than a pattern, on a large data URI
        if end < 0:
            end = len(text)
        pieces.append(text[position : opening.start()])
        images.append(ImageItem(text[opening.end() : end]))
        position = end + 1
    pieces.append(text[position:])
    return RawPrompt(image_marker.join(pieces), images)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message)
