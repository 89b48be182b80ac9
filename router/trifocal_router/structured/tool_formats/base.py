"""What a format of tool calls provides. In all of them, a call stands between the same two tags."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from trifocal_router.structured.schema.bare_values import BareValue, KindFinder
from trifocal_router.structured.schema.document import Document

OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"


class Functions:
    """A request's functions. What is learned of their schemas serves all the calls of all its choices."""

    def __init__(self, by_name: Mapping[str, Mapping[str, Any]]) -> None:
        self._by_name = by_name  # OpenAI's objects
        self._finders: dict[str, KindFinder] = {}

    def parameter(self, function: str, name: str) -> BareValue:
        """Return what a parameter's value may be. That of an unknown function may be anything."""
        if function not in self._finders:
            self._finders[function] = KindFinder(Document(self._by_name.get(function, {}).get("parameters") or {}))
        return self._finders[function].parameter(name)


@dataclass
class Unread:
    """The text of an answer that has come and is not parsed yet."""

    text: str = ""
    is_complete: bool = False  # no more will come

    def take(self, count: int) -> str:
        taken = self.text[:count]
        self.text = self.text[count:]
        return taken


class Called(NamedTuple):
    name: str


# What a reader yields: the function first, and then pieces of its arguments' JSON. None means that it needs more text.
Reading = Iterator[Called | str | None]


class ToolFormat(Protocol):
    def is_asked_for(self, prompt_text: str) -> bool:
        """Return whether a prompt with tools asks for this format."""

    def call_rule(self, function: Mapping[str, Any], max_depth: int) -> str:
        """Return Lark for what stands between the tags in a call of one function."""

    def read_call(self, unread: Unread, functions: Functions) -> Reading:
        """Read a call from its opening tag, at most up to its closing tag. If it is none, take and yield no text."""

    def earlier_arguments(self, arguments: Any, field: str) -> Any:
        """Return the arguments of a call in a chat's history as the template needs them, or refuse that `field`."""
