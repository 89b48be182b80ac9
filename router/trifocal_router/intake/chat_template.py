"""Renders a checkpoint's chat template in a sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trifocal_models.checkpoint import CheckpointError
from trifocal_router.errors import InvalidRequestError
from trifocal_router.tokenizer import Tokenizer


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
        self.supplies_space = self._supplies_space()

    def render(self, messages: list[dict[str, Any]]) -> str:
        """Text for `Tokenizer.encode`, in which only the template can have written a control token."""
        try:
            return self._template.render(
                messages=self._plain(messages), add_generation_prompt=True, **self._tokenizer.named_tokens
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error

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
                return {key: self._plain(item) for key, item in value.items()}
        return value


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from error
    return text
