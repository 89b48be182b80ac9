"""The tools of a request, and the grammar that enforces a call of one."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trifocal_router.structured.formats import sanitize
from trifocal_router.structured.tool_formats import DEFAULT_FORMAT
from trifocal_router.structured.tool_formats.base import CLOSE_TAG, OPEN_TAG, Functions, ToolFormat

_MAX_PARALLEL_CALLS = 8  # that a grammar allows in one answer
_ANY_ARGUMENTS = {"parameters": {"type": "object"}}


@dataclass(frozen=True)
class Tools:
    """The tools that the model is shown, and what `tool_choice` demands of the answer."""

    offered: Sequence[dict[str, Any]]  # OpenAI's objects
    required: Sequence[dict[str, Any]] = ()  # those of them, if any, of which the answer must be calls
    parallel: bool = True  # an answer may have several calls
    strict_names: frozenset[str] = frozenset()  # of those whose calls must fit their schemas, even if none is required
    prompt: str | None = None  # text to put after the last message

    @property
    def need_grammar(self) -> bool:
        return bool(self.required or self.strict_names)

    @property
    def functions(self) -> Functions:
        return Functions({tool["function"]["name"]: tool["function"] for tool in reversed(self.offered)})

    def grammar(
        self, encode: Callable[[str], list[int]], max_depth: int, tool_format: ToolFormat = DEFAULT_FORMAT
    ) -> str:
        """Return the grammar of the answers that consist of calls of the required tools, or else may have calls."""
        if not self.required:
            return sanitize(self._optional_calls_grammar(encode, max_depth, tool_format))
        calls = " | ".join(tool_format.call_rule(tool["function"], max_depth) for tool in self.required)
        more_calls = f' ("\\n" call){{0,{_MAX_PARALLEL_CALLS - 1}}}' if self.parallel else ""
        open_tag = _tag_rule(OPEN_TAG, encode)
        close_tag = _tag_rule(CLOSE_TAG, encode)
        return sanitize(f"start: call{more_calls}\ncall: {open_tag} ({calls}) {close_tag}")

    def _optional_calls_grammar(
        self, encode: Callable[[str], list[int]], max_depth: int, tool_format: ToolFormat
    ) -> str:
        """Return the grammar of any text in which each opening tag begins a sound call."""
        functions = [tool["function"] for tool in self.offered]
        functions = [each if each["name"] in self.strict_names else each | _ANY_ARGUMENTS for each in functions]
        calls = " | ".join(tool_format.call_rule(function, max_depth) for function in functions)
        rest_of_call = f"({calls}) {_tag_rule(CLOSE_TAG, encode)}"
        open_ids = encode(OPEN_TAG)
        if len(open_ids) == 1:
            return f"start: (<[^{open_ids[0]}]> | call)*\ncall: <[{open_ids[0]}]> {rest_of_call}"
        opening = f"opening[lazy]: TEXT {json.dumps(OPEN_TAG)}"
        return f"start: call* TEXT\ncall: opening {rest_of_call}\n{opening}\nTEXT: /(.|\\n)*/"

    def instruction(self) -> str:
        """Return text that asks for a call, for a model whose chat template has no place for tools."""
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.required)
        return f"\n\nAnswer by calling one of these functions, with its name and arguments as JSON:\n{functions}"


def _tag_rule(tag: str, encode: Callable[[str], list[int]]) -> str:
    """Return Lark for a tag: by its id if it is one token, since llguidance does not let text match an added token."""
    token_ids = encode(tag)
    return f"<[{token_ids[0]}]>" if len(token_ids) == 1 else json.dumps(tag)
