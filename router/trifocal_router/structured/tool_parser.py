"""Parses tool calls out of an answer as it streams. `tools.py` gives their format."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from trifocal_router.structured.tools import CLOSE_TAG, OPEN_TAG

_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
# What follows the opening tag, up to the brace that opens the arguments: `{"name": "...", "arguments": `.
_HEADER = re.compile(rf'\s*\{{\s*"name"\s*:\s*(?P<name>{_JSON_STRING})\s*,\s*"arguments"\s*:\s*(?=\{{)')


@dataclass
class ParsedToolCall:
    name: str
    arguments: str = ""  # JSON text, as far as it has come
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


class ToolCallParser:
    """Splits one answer into `content` and `calls` as its text comes. What does not begin as a call is content.

    Both only ever grow, so what is in them can be streamed at once. The `_parse` methods are generators that yield
    whenever they need more text.
    """

    def __init__(self, parallel: bool) -> None:
        """Unless `parallel`, calls after the first are dropped."""
        self.content = ""
        self.calls: list[ParsedToolCall] = []
        self._parallel = parallel
        self._buffer = ""  # text that has come and is not parsed yet
        self._is_complete = False
        self._parsing = self._parse_answer()

    def add(self, text: str, is_last: bool) -> None:
        """Parse as much of the answer as is certain with this next piece of it."""
        self._buffer += text
        self._is_complete = is_last
        next(self._parsing, None)

    def _parse_answer(self) -> Iterator[None]:
        while True:
            if OPEN_TAG in self._buffer:
                yield from self._parse_call()
            elif self._is_complete:
                self.content += self._buffer.rstrip() if self.calls else self._buffer
                return
            else:
                self.content += self._take(self._certain_content_length())
                yield

    def _certain_content_length(self) -> int:
        """Return how much of the buffer is content whatever follows.

        What may begin an opening tag is held back, and so is white space: around a call, it is no content.
        """
        partial_tag = max(length for length in range(len(OPEN_TAG)) if self._buffer.endswith(OPEN_TAG[:length]))
        return len(self._buffer[: len(self._buffer) - partial_tag].rstrip())

    def _parse_call(self) -> Iterator[None]:
        """Parse the buffer through the end of what its first opening tag begins."""
        text_before = self._take(self._buffer.index(OPEN_TAG))
        header = _HEADER.match(self._buffer, len(OPEN_TAG))
        while not header and CLOSE_TAG not in self._buffer and not self._is_complete:
            yield
            header = _HEADER.match(self._buffer, len(OPEN_TAG))

        if header:
            self.content += text_before.rstrip()
            self._take(header.end())
            call = self._add_call(json.loads(header["name"]))
            yield from self._parse_arguments(call)
            while CLOSE_TAG not in self._buffer:
                yield
            self._take_through_close_tag()
            return

        text = self._take_through_close_tag()
        if self._add_unusual_call(text):
            self.content += text_before.rstrip()
        else:
            self.content += text_before + text

    def _parse_arguments(self, call: ParsedToolCall) -> Iterator[None]:
        """Move characters to the call's arguments until their braces close, or a closing tag comes too early."""
        scanner = _ObjectScanner()
        while True:
            while not self._buffer or (not self._is_complete and CLOSE_TAG[:-1].startswith(self._buffer)):
                yield  # the buffer is empty, or may yet become a closing tag
            if not scanner.in_string and self._buffer.startswith(CLOSE_TAG):
                return
            character = self._take(1)
            call.arguments += character
            scanner.feed(character)
            if scanner.depth == 0:
                return

    def _add_unusual_call(self, text: str) -> bool:
        """Add a whole call whose keys are in another order, or that has no arguments. Return whether it was one."""
        with suppress(ValueError, RecursionError):
            match json.loads(text.removeprefix(OPEN_TAG).removesuffix(CLOSE_TAG)):
                case {"name": str(name), **rest}:
                    arguments = rest.get("arguments", {})
                    arguments_text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                    self._add_call(name, arguments_text)
                    return True
        return False

    def _add_call(self, name: str, arguments: str = "") -> ParsedToolCall:
        call = ParsedToolCall(name, arguments)
        if self._parallel or not self.calls:
            self.calls.append(call)
        return call

    def _take(self, count: int) -> str:
        taken = self._buffer[:count]
        self._buffer = self._buffer[count:]
        return taken

    def _take_through_close_tag(self) -> str:
        """Take the buffer through its first closing tag, or all of it if it has none."""
        text, tag, self._buffer = self._buffer.partition(CLOSE_TAG)
        return text + tag


class _ObjectScanner:
    """Follows the text of a JSON object character by character, counting the braces that are outside its strings."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._is_escaped = False

    def feed(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._is_escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1
