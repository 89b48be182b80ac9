"""Tool calls in the format of Qwen's templates: how one is enforced, and how it is read from an answer."""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trifocal_router.structured.formats import checked, json_rule

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_MOST_CALLS = 8  # that a grammar allows in one answer
_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")\s*,\s*"arguments"\s*:\s*(?=\{)'
)


@dataclass(frozen=True)
class Tools:
    offered: Sequence[dict[str, Any]]  # OpenAI's objects
    required: Sequence[dict[str, Any]] = ()  # those of them, if any, of which the answer must be calls
    parallel: bool = True

    def grammar(self, encode: Callable[[str], list[int]], max_depth: int) -> str:
        def tag(text: str) -> str:
            """llguidance does not let text match a token that was added to the vocabulary."""
            return f"<[{ids[0]}]>" if len(ids := encode(text)) == 1 else json.dumps(text)

        def body(function: dict[str, Any]) -> str:
            head = f'\n{{"name": {json.dumps(function["name"])}, "arguments": '
            schema = function.get("parameters") or {"additionalProperties": False}
            return f"{json.dumps(head)} {json_rule(schema | {'type': 'object'}, max_depth)}"

        bodies = " | ".join(body(tool["function"]) for tool in self.required)
        more = f' ("\\n" call){{0,{_MOST_CALLS - 1}}}' if self.parallel else ""
        return checked(f'start: call{more}\ncall: {tag(OPEN)} ({bodies}) "}}\\n" {tag(CLOSE)}')

    def instruction(self) -> str:
        """For a model whose template has no place for tools."""
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.required)
        return f"\n\nAnswer by calling one of these functions, with its name and arguments as JSON:\n{functions}"


@dataclass
class Call:
    name: str
    arguments: str = ""
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


class CallReader:
    """Splits an answer into content and calls as it comes. What does not begin as a call is content."""

    def __init__(self, parallel: bool) -> None:
        self.content = ""
        self.calls: list[Call] = []
        self._parallel = parallel
        self._unread, self._is_over = "", False
        self._reading = self._read()

    def add(self, text: str, is_last: bool) -> None:
        self._unread, self._is_over = self._unread + text, is_last
        next(self._reading, None)

    def _read(self) -> Iterator[None]:
        """Yields when it needs more text."""
        while True:
            while OPEN not in self._unread:
                # White space is held back too: around a call, it is no content.
                held = next(n for n in reversed(range(len(OPEN))) if self._unread.endswith(OPEN[:n]))
                sure = self._unread[: len(self._unread) - held].rstrip()
                if self._is_over:
                    self.content += self._unread.rstrip() if self.calls else self._unread
                    return
                self.content += self._take(len(sure))
                yield
            before = self._take(self._unread.index(OPEN))
            while (
                not (head := _HEAD.match(self._unread, len(OPEN))) and CLOSE not in self._unread and not self._is_over
            ):
                yield
            if head:
                self.content += before.rstrip()
                self._take(head.end())
                yield from self._read_arguments(self._begin(json.loads(head[1])))
            else:
                text = self._take(len("".join(self._unread.partition(CLOSE)[:2])))
                self.content += before.rstrip() if self._read_whole(text) else before + text

    def _read_arguments(self, call: Call) -> Iterator[None]:
        depth, in_string, is_escaped = 0, False, False
        while depth or not call.arguments:
            while not self._unread or (not self._is_over and CLOSE[:-1].startswith(self._unread)):
                yield
            if not in_string and self._unread.startswith(CLOSE):  # before the braces have closed
                break
            call.arguments += (character := self._take(1))
            if is_escaped or in_string:
                in_string, is_escaped = is_escaped or character != '"', not is_escaped and character == "\\"
            else:
                in_string, depth = character == '"', depth + (character == "{") - (character == "}")
        while CLOSE not in self._unread:
            yield
        self._take(self._unread.index(CLOSE) + len(CLOSE))

    def _read_whole(self, text: str) -> bool:
        """A call whose keys are in another order, or that has no arguments."""
        with suppress(ValueError, RecursionError):
            match json.loads(text.removeprefix(OPEN).removesuffix(CLOSE)):
                case {"name": str(name), **rest}:
                    arguments = rest.get("arguments", {})
                    self._begin(name).arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
                    return True
        return False

    def _begin(self, name: str) -> Call:
        call = Call(name)
        if self._parallel or not self.calls:
            self.calls.append(call)
        return call

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken
