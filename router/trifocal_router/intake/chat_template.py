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
from trifocal_router.structured.tools import OPEN_TAG
from trifocal_router.text.tokenizer import Tokenizer

_PROBE_QUESTION = {"role": "user", "content": [{"type": "text", "text": "x"}]}
_PROBE_ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "x"}]}
_PROBE_TOOL = {"type": "function", "function": {"name": "a_probe"}}


class ChatTemplate:
    """A compiled chat template, and what probing it has shown about it.

    In the text that it renders, only the template can have written a control token: users' text is masked first.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        try:
            self._template = _sandbox().from_string(source)
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template is not valid: {error}") from error
        self._tokenizer = tokenizer
        self.supplies_space = self._probe_leading_space()
        self._supports_tools = self._probe_tools()

    def apply(self, prompt: ChatPrompt) -> str:
        """Return the prompt's text for `Tokenizer.encode`, up to where the answer begins."""
        messages = prompt.messages
        offered_tools = prompt.tools.offered if prompt.tools else None
        if not self._supports_tools:
            messages = _with_tools_as_text(prompt)
            offered_tools = None
        if not prompt.continue_final_message:
            return self._render(messages, offered_tools)
        # The template would close the last message, so the text is cut at a mark that is put at its end.
        mark = secrets.token_hex(16)
        text, found, _ = self._render(_append_text(messages, mark), offered_tools).partition(mark)
        if not found:
            raise InvalidRequestError("`continue_final_message` does not work with this model's chat template")
        return text

    def _render(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] | None = None) -> str:
        try:
            return self._template.render(
                messages=self._masked(messages),
                tools=self._masked(list(tools)) if tools else None,
                add_generation_prompt=True,
                **self._tokenizer.named_tokens,
            )
        except (jinja2.TemplateError, TypeError, LookupError, RecursionError) as error:
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error

    def _masked(self, value: Any) -> Any:
        """Return a copy of nested lists and dicts in whose strings no control token can start."""
        match value:
            case str():
                return self._tokenizer.mask_control_tokens(require_unicode(value))
            case list():
                return [self._masked(item) for item in value]
            case dict():
                return {self._masked(key): self._masked(item) for key, item in value.items()}
        return value

    def _probe_tools(self) -> bool:
        """Return whether the template shows the model its tools, and asks for calls in the format that we parse."""
        try:
            text = self._render([_PROBE_QUESTION], [_PROBE_TOOL])
        except InvalidRequestError:
            return False
        return "a_probe" in text and OPEN_TAG in text and '"arguments"' in text

    def _probe_leading_space(self) -> bool:
        """Return whether the template puts a space before an earlier answer, but leaves a new one's to the model.

        SmolVLM's does. That space is then no part of the answer: sent back in the next turn, it would be doubled.
        """
        try:
            first_turn = self._render([_PROBE_QUESTION])
            second_turn = self._render([_PROBE_QUESTION, _PROBE_ANSWER, _PROBE_QUESTION])
        except InvalidRequestError:
            return False
        return second_turn.startswith(first_turn + " x")


def require_unicode(text: str) -> str:
    """Return the text, or refuse it if it has a surrogate, which could pass for a masked character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from error
    return text


def _sandbox() -> ImmutableSandboxedEnvironment:
    """Return an environment with the settings and functions that transformers gives a chat template."""

    def to_json(value: Any, **options: Any) -> str:
        options.setdefault("ensure_ascii", False)
        return json.dumps(value, **options)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def strftime_now(form: str) -> str:
        return datetime.now().strftime(form)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = strftime_now
    return environment


def _with_tools_as_text(prompt: ChatPrompt) -> list[dict[str, Any]]:
    """Return the messages for a template that has no tools. Only a call that a grammar enforces can be asked for."""
    tools = prompt.tools
    has_earlier_calls = any(message["role"] == "tool" or "tool_calls" in message for message in prompt.messages)
    if has_earlier_calls or (tools and not tools.required):
        raise InvalidRequestError(
            "this model's chat template has no tools, so it takes no tool calls or results in `messages`, and "
            "`tools` only with a `tool_choice` that is required or names one"
        )
    return _append_text(prompt.messages, tools.instruction()) if tools else prompt.messages


def _append_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Return the messages with one more text part at the end of the last."""
    *earlier, last = messages
    content = [*last["content"], {"type": "text", "text": text}]
    return [*earlier, last | {"content": content}]
