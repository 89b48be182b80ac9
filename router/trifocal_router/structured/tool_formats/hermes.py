"""Calls as JSON, as Qwen3-VL writes them: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trifocal_router.structured.formats import json_rule, parameters_of
from trifocal_router.structured.tool_formats.base import CLOSE_TAG, OPEN_TAG, Called, Functions, Reading, Unread

_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
# What follows the opening tag, up to the brace that opens the arguments: `{"name": "...", "arguments": `.
_HEADER = re.compile(rf'\s*\{{\s*"name"\s*:\s*(?P<name>{_JSON_STRING})\s*,\s*"arguments"\s*:\s*(?=\{{)')


class HermesFormat:
    def is_asked_for(self, prompt_text: str) -> bool:
        return OPEN_TAG in prompt_text and '"arguments"' in prompt_text

    def call_rule(self, function: Mapping[str, Any], max_depth: int) -> str:
        header = f'\n{{"name": {json.dumps(function["name"])}, "arguments": '
        arguments = json_rule(parameters_of(function), max_depth, function["name"])
        return f'{json.dumps(header)} {arguments} "}}\\n"'

    def read_call(self, unread: Unread, functions: Functions) -> Reading:
        while not (header := _HEADER.match(unread.text, len(OPEN_TAG))):
            if CLOSE_TAG in unread.text or unread.is_complete:
                yield from _read_unusual_call(unread.text.partition(CLOSE_TAG)[0].removeprefix(OPEN_TAG))
                return
            yield None
        unread.take(header.end())
        yield Called(json.loads(header["name"]))

        scanner = _ObjectScanner()
        while True:
            yield unread.take(scanner.scan(unread))
            if scanner.has_ended or unread.is_complete:
                return
            yield None

    def earlier_arguments(self, arguments: Any, field: str) -> Any:
        return arguments


def _read_unusual_call(text: str) -> Reading:
    """Read a whole call whose keys are in another order, or that has no arguments."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), **rest}:
                arguments = rest.get("arguments", {})
                arguments_text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                yield Called(name)
                yield arguments_text


class _ObjectScanner:
    """Follows the text of a JSON object until its braces close, or a closing tag comes too early."""

    def __init__(self) -> None:
        self.has_ended = False
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def scan(self, unread: Unread) -> int:
        """Return how much of the text is certain to belong to the object."""
        for index, character in enumerate(unread.text):
            if character == "<" and not self._in_string:
                ahead = unread.text[index : index + len(CLOSE_TAG)]
                self.has_ended = ahead == CLOSE_TAG
                if self.has_ended or (CLOSE_TAG.startswith(ahead) and not unread.is_complete):
                    return index
            self._feed(character)
            if self._depth == 0:
                self.has_ended = True
                return index + 1
        return len(unread.text)

    def _feed(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = character == "\\"
        elif character == "{":
            self._depth += 1
        elif character == "}":
            self._depth -= 1
