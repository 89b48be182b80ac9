"""The body of a request for a response, and its translation into a `Request`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trifocal_router.api.fields import Fields, Items, Json
from trifocal_router.api.openai.messages import Message
from trifocal_router.api.openai.request import ChatBody, ConversationBody
from trifocal_router.api.responses.items import CheckedItem, MessageItem
from trifocal_router.api.responses.tools import ResponseToolFields
from trifocal_router.errors import InvalidRequestError
from trifocal_router.params import Params
from trifocal_router.request import FIT_CONTEXT, Request

_LOGPROBS = "message.output_text.logprobs"
_NOT_STORED = "nothing is stored here, so send the earlier items in `input`"
# A chat's fields, each with the one that does its work here.
_CHAT_FIELDS = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
    "functions": "tools",
    "function_call": "tool_choice",
    "verbosity": "text.verbosity",
}

_Name = Annotated[str, Field(max_length=256)]
_Metadata = Annotated[  # within OpenAI's limits
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]


class Reasoning(Fields):
    refused = {"context": ("auto",), "mode": ("standard",), "experimental": ()}  # noqa: RUF012
    harmless = frozenset({"summary", "generate_summary"})  # the thought itself is sent

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class PlainFormat(Fields):
    refused = dict.fromkeys(["schema", "json_schema", "value"], ())
    advice = dict.fromkeys(refused, "give the `type` json_schema, with `schema` beside it")

    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")
    # The reply repeats these. A schema is always enforced, and the model is not shown it.
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class Text(Fields):
    refused = {"verbosity": ("medium",)}  # noqa: RUF012

    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None


class ResponseBody(ConversationBody, ResponseToolFields):
    refused = ChatBody.refused | {
        **dict.fromkeys(["previous_response_id", "conversation", "previous_input_messages", "prompt"], ()),
        **dict.fromkeys(["context_management", "access_programs", "tool_prompt"], ()),
        **dict.fromkeys(["background", "enable_response_messages"], (False,)),
        **dict.fromkeys(_CHAT_FIELDS, ()),
        "image": ({"context_compression": "auto"}, {"context_compression": "disabled"}),
    }
    advice = {  # noqa: RUF012
        **dict.fromkeys(["previous_response_id", "conversation"], _NOT_STORED),
        **{name: f"here it is `{own_name}`" for name, own_name in _CHAT_FIELDS.items()},
        "background": "nothing is stored here, so wait for the reply or stream it",
        "prompt": "nothing is stored here, so send `instructions` and `input`",
        "tool_prompt": "put its text in the last item",
    }
    harmless = ConversationBody.harmless | {
        *("background_options", "storage_routing"),
        "max_tool_calls",  # which counts only calls of OpenAI's own tools
    }

    input: Items[CheckedItem] | str = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: Items[_Name] | None = None  # the others name fields of items that no response here has
    truncation: Literal["auto", "disabled"] | None = None
    metadata: _Metadata | None = None

    @model_validator(mode="after")
    def _refuse_what_a_response_has_no_place_for(self) -> Self:
        if self.n not in (None, 1):
            raise InvalidRequestError("`n` is not supported, except as 1; a response has one answer")
        asked = {
            "prompt_logprobs": self.prompt_logprobs is not None,
            "return_token_ids": self.return_token_ids,
            "stream_options.continuous_usage_stats": self.stream_options and self.stream_options.continuous_usage_stats,
        }
        for name, is_asked in asked.items():
            if is_asked:
                raise InvalidRequestError(f"`{name}` is not supported here; use /v1/chat/completions")
        return self

    @property
    def lists_logprobs(self) -> bool:
        return bool(self.top_logprobs) or _LOGPROBS in (self.include or ())

    def to_request(self, messages: list[Message], generation_config: Mapping[str, Any]) -> Request:
        """Translate the body. `messages` are what `conversation.py` has made of its `instructions` and `input`."""
        prompt = self._chat_prompt(messages)
        prompt = replace(prompt, tools=self.offered_tools(), reasoning_effort=self._effort)
        if self._continues_answer and not messages[-1].tool_calls:  # which a template writes after the text
            prompt = replace(prompt, continue_final_message=True)
        params = self._to_params(generation_config, max_tokens=self.max_output_tokens, top_logprobs=self.top_logprobs)
        request = self._request(prompt, params)
        if self.truncation == "auto" and request.prompt.keep_last is None:
            return replace(request, prompt=replace(request.prompt, keep_last=FIT_CONTEXT))
        return request

    def settings(self, params: Params) -> Json:
        """Return the fields of a response that repeat its request."""
        choice = self.tool_choice or "auto"
        return {
            "instructions": self.instructions,
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": self._text_format},
            "reasoning": {"effort": self._effort, "summary": None},
            "max_output_tokens": params.max_tokens,
            "top_logprobs": params.top_logprobs,
            "truncation": self.truncation or "disabled",
            "metadata": self.metadata or {},
            "user": self.user if isinstance(self.user, str) else None,
            "store": False,
            "background": False,
            "previous_response_id": None,
        }

    def drop_inputs(self) -> bool:
        self.input = ""
        self.include = [_LOGPROBS] if self.lists_logprobs else None
        for name in "instructions", "tools", "tool_choice", "text", "metadata":
            setattr(self, name, None)
        return super().drop_inputs()

    @property
    def _effort(self) -> str | None:
        return self.reasoning.effort if self.reasoning else None

    @property
    def _text_format(self) -> Json:
        return self.text.format.model_dump(by_alias=True) if self.text and self.text.format else {"type": "text"}

    @property
    def _continues_answer(self) -> bool:
        """As in vLLM, an answer that was cut short goes on if it is the last item, and the body does not say."""
        kwargs = self.chat_template_kwargs or {}
        for name in "add_generation_prompt", "continue_final_message":
            if getattr(self, name) is not None or kwargs.get(name) is not None:
                return False
        last = self.input[-1] if self.input else None
        return isinstance(last, MessageItem) and last.is_unfinished_answer

    def _format_fields(self) -> Json:
        """`text.format` is a chat's `response_format`, with a schema beside its `type`."""
        fields = super()._format_fields()
        text_format = self._text_format
        if text_format["type"] == "text":
            return fields
        if fields["response_format"] is not None:
            raise InvalidRequestError("`text.format` and `response_format` cannot be combined; give one of them")
        return fields | {"response_format": text_format}
