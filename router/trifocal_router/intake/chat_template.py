"""Renders a checkpoint's chat template in a sandbox."""

import json
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_router.errors import InvalidRequestError
from trifocal_router.request import ChatPrompt
from trifocal_router.structured.tools import OPEN
from trifocal_router.text.tokenizer import Tokenizer


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template is not valid: {error}") from error
        self._tokenizer = tokenizer
        self.supplies_space, self._has_tools = self._supplies_space(), self._writes_tools()

    def text_of(self, prompt: ChatPrompt) -> str:
        messages, tools = prompt.messages, prompt.tools
        if not self._has_tools:
            has_history = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
            if has_history or (tools and not tools.required):
                raise InvalidRequestError(
                    "this model's chat template has no tools, so it takes no tool calls or results in `messages`, and "
                    "`tools` only with a `tool_choice` that is required or names one"
                )
            if tools:
                messages, tools = _with_last_text(messages, tools.instruction()), None
        if not prompt.continue_final_message:
            return self.render(messages, tools.offered if tools else None)
        mark = secrets.token_hex(16)
        text, found, _ = self.render(_with_last_text(messages, mark), tools.offered if tools else None).partition(mark)
        if not found:
            raise InvalidRequestError("`continue_final_message` does not work with this model's chat template")
        return text

    def render(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] | None = None) -> str:
        """Text for `Tokenizer.encode`, in which only the template can have written a control token."""
        try:
            given = {"messages": self._plain(messages), "tools": self._plain(tools and list(tools))}
            return self._template.render(**given, add_generation_prompt=True, **self._tokenizer.named_tokens)
        except (jinja2.TemplateError, TypeError, LookupError, RecursionError) as error:
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error

    def _writes_tools(self) -> bool:
        """Whether it shows the model its tools, and asks for calls in the format that we can read."""
        question = {"role": "user", "content": [{"type": "text", "text": "x"}]}
        try:
            text = self.render([question], [{"type": "function", "function": {"name": "a_probe"}}])
        except InvalidRequestError:
            return False
        return "a_probe" in text and OPEN in text and '"arguments"' in text

    def _supplies_space(self) -> bool:
        """Whether it puts a space before an earlier answer that it leaves for the model to write before a new one.

        SmolVLM's does. That space is then no part of the answer: sent back in the next turn, it would be doubled.
        """
        question, answer = (
            {"role": role, "content": [{"type": "text", "text": "x"}]} for role in ("user", "assistant")
        )
        try:
            return self.render([question, answer, question]).startswith(self.render([question]) + " x")
        except InvalidRequestError:
            return False

    def _plain(self, value: Any) -> Any:
        match value:
            case str():
                return self._tokenizer.as_plain_text(require_unicode(value))
            case list():
                return [self._plain(item) for item in value]
            case dict():
                return {self._plain(key): self._plain(item) for key, item in value.items()}
        return value


def _with_last_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    *earlier, last = messages
    return [*earlier, last | {"content": [*last["content"], {"type": "text", "text": text}]}]


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from error
    return text
