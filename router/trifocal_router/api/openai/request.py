"""OpenAI's requests, with the extras of vLLM and TGI."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictInt

from trifocal_router.api.fields import Biases, Items
from trifocal_router.api.openai.messages import Message, TextPart, chat_prompt
from trifocal_router.api.tgi.request import markdown_prompt
from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import MAX_TOP_LOGPROBS
from trifocal_router.params import MAX_BEAM_WIDTH, Params, scores_prompt
from trifocal_router.request import RawPrompt, Request
from trifocal_router.structured.formats import Format
from trifocal_router.structured.tools import Tools


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ProcessorOptions(BaseModel):
    max_pixels: int | None = Field(default=None, ge=1)


class Body(ProcessorOptions):
    """A null is the same as a field left out."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Biases | None = None
    seed: int | None = None
    n: int | None = None
    best_of: int | None = None
    stop: Items[str] | str | None = None
    response_format: dict[str, Any] | None = None

    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    prompt_logprobs: int | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    return_token_ids: bool | None = None
    return_stages: bool | None = None

    @property
    def pixel_limit(self) -> int | None:
        return self.max_pixels or (self.mm_processor_kwargs or self).max_pixels

    def params(self, generation_config: Mapping[str, Any], **own: Any) -> Params:
        given = self.model_dump(include=set(Params.__dataclass_fields__))
        given["stop"] = [self.stop] if isinstance(self.stop, str) else self.stop
        given["prompt_logprobs"] = scores_prompt(self.prompt_logprobs)
        given["format"] = Format.read(self.response_format, "response_format")
        if self.use_beam_search:
            name, width = ("n", 1 if self.n is None else self.n) if self.best_of is None else ("best_of", self.best_of)
            if not 1 <= width <= MAX_BEAM_WIDTH:
                raise InvalidRequestError(f"`{name}` must be from 1 to {MAX_BEAM_WIDTH} beams. Given: {width}")
            given["beam_width"] = width
        chosen = {name: value for name, value in [*given.items(), *own.items()] if value is not None}
        params = Params(**chosen).with_defaults(generation_config)
        if self.stream:
            params.check_streamable()
        return params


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
        return sum(len(part.text) for message in self.messages for part in message.parts if isinstance(part, TextPart))

    def to_request(self, generation_config: Mapping[str, Any]) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true")
        prompt = replace(
            chat_prompt(self.messages),
            max_pixels=self.pixel_limit,
            tools=self.offered_tools(),
            continue_final_message=bool(self.continue_final_message),
        )
        return Request(prompt, self.params(generation_config, max_tokens=self.max_completion_tokens))

    def offered_tools(self) -> Tools | None:
        offered = [tool.model_dump(exclude_none=True) for tool in self.tools or ()]
        choice, parallel = self.tool_choice, self.parallel_tool_calls is not False
        if choice in (None, "auto", "none"):
            return Tools(offered, parallel=parallel) if offered and choice != "none" else None
        if choice == "required" and offered:
            return Tools(offered, offered, parallel)
        name = choice.function.name if isinstance(choice, Tool) else choice  # TGI takes a bare name
        if named := [tool for tool in offered if tool["function"]["name"] == name]:
            return Tools(offered, named[:1], parallel=False)
        raise InvalidRequestError(f"`tool_choice` is {name!r}, but `tools` has no such function")


class CompletionBody(Body):
    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None
    suffix: str | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is text, or token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def characters(self) -> int:
        return sum(len(prompt) for prompt in self.prompts if isinstance(prompt, str))

    def to_requests(self, generation_config: Mapping[str, Any], image_marker: str, most: int) -> list[Request]:
        if self.suffix:
            raise InvalidRequestError("`suffix` is not supported")
        if len(self.prompts) > most:
            raise InvalidRequestError(
                f"`prompt` has {len(self.prompts)} prompts, and the limit is {most} (--max-client-batch-size)"
            )
        echoes_scores = True if self.echo and self.logprobs is not None else None
        max_tokens = 16 if self.max_tokens is None else self.max_tokens
        params = self.params(
            generation_config, max_tokens=max_tokens, top_logprobs=self.logprobs, prompt_logprobs=echoes_scores
        )
        prompts = [
            markdown_prompt(given, image_marker) if isinstance(given, str) else RawPrompt("", token_ids=given)
            for given in self.prompts
        ]
        return [Request(replace(prompt, max_pixels=self.pixel_limit), params) for prompt in prompts]
