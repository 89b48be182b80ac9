"""OpenAI's request bodies, with the extras of vLLM and TGI, and their translation into a `Request`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictInt

from trifocal_router.api.fields import Biases, CallerFields, Items, check_repeats, sampling_fields
from trifocal_router.api.openai.messages import Message, TextPart, chat_prompt
from trifocal_router.api.tgi.request import markdown_prompt
from trifocal_router.errors import InvalidRequestError
from trifocal_router.media_settings import MediaSettings, PixelLimits
from trifocal_router.options import MAX_TOP_LOGPROBS, Options
from trifocal_router.params import MAX_BEAM_WIDTH, Params, wants_prompt_logprobs
from trifocal_router.request import RawPrompt, Request
from trifocal_router.structured.formats import Format
from trifocal_router.structured.tools import Tools

_DEFAULT_COMPLETION_TOKENS = 16
_CHARACTERS_PER_ID = 4

# A body takes every field of `Params` under its own name, except these.
_ASKED_FOR_OTHERWISE = {"beam_width", "format", "top_logprobs"}
_NOT_OFFERED = {"keep_stop_text", "processed_logprobs", "frequency_counts_prompt"}
_SAMPLING_NAMES = [name for name in Params.model_fields if name not in _ASKED_FOR_OTHERWISE | _NOT_OFFERED]
_SamplingFields: Any = sampling_fields({name: name for name in _SAMPLING_NAMES})


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ProcessorOptions(BaseModel):
    max_pixels: int | None = Field(default=None, ge=1)


class Body(_SamplingFields, ProcessorOptions, CallerFields):
    """What chats and completions share. A null is the same as a field left out."""

    # The sampling fields whose form here is not that of `Params`.
    stop: Items[str] | str | None = None
    stop_token_ids: Items[int] | None = None
    logit_bias: Biases | None = None
    prompt_logprobs: int | None = None

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    use_beam_search: bool | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    return_token_ids: bool | None = None
    return_stages: bool | None = None

    @property
    def pixel_limit(self) -> int | None:
        """The request's `max_pixels`, which it may also give in vLLM's `mm_processor_kwargs`."""
        if self.max_pixels or not self.mm_processor_kwargs:
            return self.max_pixels
        return self.mm_processor_kwargs.max_pixels

    def drop_inputs(self) -> bool:
        self.model = None
        self.logit_bias = None
        self.response_format = None
        return super().drop_inputs()

    def _to_params(self, generation_config: Mapping[str, Any], **overrides: Any) -> Params:
        """Translate the sampling fields. Those of `overrides` that are not None take their place."""
        fields = {name: getattr(self, name) for name in _SAMPLING_NAMES}
        fields["stop"] = [self.stop] if isinstance(self.stop, str) else self.stop
        fields["prompt_logprobs"] = wants_prompt_logprobs(self.prompt_logprobs)
        fields["format"] = Format.read(self.response_format, "response_format")
        fields["beam_width"] = self._beam_width()
        fields |= {name: value for name, value in overrides.items() if value is not None}
        params = Params.from_given(fields).with_defaults(generation_config)
        if self.stream:
            params.check_streamable()
        return params

    def _beam_width(self) -> int | None:
        """Return the number of beams, which is `best_of` or else `n`, or None without `use_beam_search`."""
        if not self.use_beam_search:
            return None
        name = "n" if self.best_of is None else "best_of"
        width = getattr(self, name)
        if width is None:
            return 1
        if not 1 <= width <= MAX_BEAM_WIDTH:
            raise InvalidRequestError(f"`{name}` must be from 1 to {MAX_BEAM_WIDTH} beams. Given: {width}")
        return width


class Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Body):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Items[Tool] | None = None
    tool_choice: Tool | str | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None

    @property
    def characters(self) -> int:
        """The length of the messages' text, for the header `x-compute-characters`."""
        return sum(len(part.text) for message in self.messages for part in message.parts if isinstance(part, TextPart))

    def to_request(self, generation_config: Mapping[str, Any]) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true")
        prompt = replace(
            MediaSettings(PixelLimits(max_pixels=self.pixel_limit)).apply(chat_prompt(self.messages)),
            tools=self.offered_tools(),
            continue_final_message=bool(self.continue_final_message),
        )
        params = self._to_params(
            generation_config, max_tokens=self.max_completion_tokens, top_logprobs=self.top_logprobs
        )
        return Request(prompt, params)

    def drop_inputs(self) -> bool:
        self.messages = []
        self.tools = None
        self.tool_choice = None
        return super().drop_inputs()

    def offered_tools(self) -> Tools | None:
        """Return the tools as `tool_choice` offers them, or None if the model is to see none."""
        offered = [tool.model_dump(exclude_none=True) for tool in self.tools or ()]
        choice = self.tool_choice
        parallel = self.parallel_tool_calls is not False
        if choice == "none":
            return None
        if choice in (None, "auto"):
            return Tools(offered, parallel=parallel) if offered else None
        if choice == "required" and offered:
            return Tools(offered, required=offered, parallel=parallel)
        name = choice.function.name if isinstance(choice, Tool) else choice  # TGI takes a bare name
        for tool in offered:
            if tool["function"]["name"] == name:
                return Tools(offered, required=[tool], parallel=False)
        raise InvalidRequestError(f"`tool_choice` is {name!r}, but `tools` has no such function")


class CompletionBody(Body):
    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None
    suffix: str | None = None

    @property
    def prompts(self) -> list[Any]:
        """The body's one or several prompts. Each is text, or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def characters(self) -> int:
        """The length of the prompts that are text, for the header `x-compute-characters`."""
        return sum(len(prompt) for prompt in self.prompts if isinstance(prompt, str))

    def to_requests(self, generation_config: Mapping[str, Any], image_marker: str, options: Options) -> list[Request]:
        """Return a request for each prompt. As in TGI, text may have images in Markdown."""
        if self.suffix:
            raise InvalidRequestError("`suffix` is not supported")
        max_prompts = options.max_client_batch_size
        if len(self.prompts) > max_prompts:
            raise InvalidRequestError(
                f"`prompt` has {len(self.prompts)} prompts, and the limit is {max_prompts} (--max-client-batch-size)"
            )
        overrides = {"top_logprobs": self.logprobs}
        if self.max_tokens is None:
            overrides["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
        if self.echo and self.logprobs is not None:
            overrides["prompt_logprobs"] = True
        params = self._to_params(generation_config, **overrides)
        if self.echo or (self.return_token_ids and len(self.prompts) > 1):
            characters = sum(
                len(given) if isinstance(given, str) else _CHARACTERS_PER_ID * len(given) for given in self.prompts
            )
            check_repeats("echo" if self.echo else "return_token_ids", characters, params.n, options.max_answer_tokens)

        requests = []
        for given in self.prompts:
            if isinstance(given, str):
                prompt = markdown_prompt(given, image_marker, options.max_images)
            else:
                prompt = RawPrompt("", token_ids=given)
            requests.append(Request(MediaSettings(PixelLimits(max_pixels=self.pixel_limit)).apply(prompt), params))
        return requests

    def drop_inputs(self) -> bool:
        if not self.echo:
            self.prompt = ""
        return super().drop_inputs() and not self.echo
