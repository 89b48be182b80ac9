"""Calls as tags, as Qwen3.5 writes them. A string stands bare, so only the tool's schema says what a value is.

    <tool_call>
    <function=search>
    <parameter=query>
    any text
    </parameter>
    </function>
    </tool_call>

`schema/tagged.py` writes the grammar of the parameters.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.formats import json_rule, parameters_of
from trifocal_router.structured.schema.bare_values import BareValue
from trifocal_router.structured.schema.tagged import MAX_NAME_LENGTH, check_name
from trifocal_router.structured.tool_formats.base import CLOSE_TAG, OPEN_TAG, Called, Functions, Reading, Unread

_HEADER = re.compile(r"\s*+<function=(?P<name>[^<>\n]++)>")
_PARAMETER_OR_END = re.compile(
    rf"<parameter=(?P<name>[^<>\n]{{0,{MAX_NAME_LENGTH}}})>(?=[\s\S])\n?|</function>|(?={CLOSE_TAG})"
)
_MAX_TAG_LENGTH = len("<parameter=>") + MAX_NAME_LENGTH
# A value may spell its own closing tag, so that counts only before another tag. A model may also forget the last one.
_ENDINGS = ["</parameter><parameter=", "</parameter></function>", f"</parameter>{CLOSE_TAG}", f"</function>{CLOSE_TAG}"]
_SPACE = r"\s{0,64}"  # between those tags. It is held back, and read again with each token.
_VALUE_END = re.compile(
    rf"\n?(</parameter>(?={_SPACE}(<parameter=|</function>|{CLOSE_TAG}))|(?=</function>{_SPACE}{CLOSE_TAG}))"
)


class QwenXmlFormat:
    def is_asked_for(self, prompt_text: str) -> bool:
        return all(tag in prompt_text for tag in (OPEN_TAG, "<function=", "<parameter="))

    def call_rule(self, function: Mapping[str, Any], max_depth: int) -> str:
        name = function["name"]
        check_name(name, "the tool")
        header = json.dumps(f"\n<function={name}>\n")
        return f'{header} {json_rule(parameters_of(function), max_depth, name, is_tagged=True)} "</function>\\n"'

    def read_call(self, unread: Unread, functions: Functions) -> Reading:
        while not (header := _HEADER.match(unread.text, len(OPEN_TAG))):
            if CLOSE_TAG in unread.text or unread.is_complete:
                return
            yield None
        unread.take(header.end())
        yield Called(header["name"])

        yield "{"
        separator = ""
        while True:
            while not (tag := _PARAMETER_OR_END.search(unread.text)):
                if unread.is_complete:  # an answer that was cut short has arguments that are too
                    return
                unread.take(_length_before_tag(unread.text))
                yield None
            unread.take(tag.end())
            if tag["name"] is None:
                yield "}"
                return
            yield f"{separator}{_quoted(tag['name'])}: "
            yield from _read_value(unread, functions.parameter(header["name"], tag["name"]))
            separator = ", "

    def earlier_arguments(self, arguments: Any, field: str) -> Any:
        if arguments in (None, ""):  # which clients send for a call that has none
            return {}
        if not isinstance(arguments, dict):
            raise InvalidRequestError(
                f"`{field}` must be a JSON object, since this model's chat template lists its keys"
            )
        return arguments


def _length_before_tag(text: str) -> int:
    """Return how much of a text with no whole tag can be no part of one."""
    start = text.rfind("<")
    return start if start >= 0 and len(text) - start <= _MAX_TAG_LENGTH else len(text)


def _read_value(unread: Unread, value: BareValue) -> Reading:
    """Read a value and its closing tag. A string is passed on as it comes, and anything else when it is whole."""
    held = ""
    is_string = False
    while True:
        text, has_ended = _take_value_text(unread)
        held += text
        if not is_string and value.must_be_string(held):
            is_string = True
            yield '"'
        if is_string:
            yield _quoted(held)[1:-1]
            held = ""
        if has_ended:
            yield '"' if is_string else value.as_json(held)
            return
        if unread.is_complete:
            yield held
            return
        yield None


def _take_value_text(unread: Unread) -> tuple[str, bool]:
    """Take what is certain to belong to a value. Return it, and whether the value has ended."""
    if end := _VALUE_END.search(unread.text):
        return unread.take(end.end())[: end.start()], True
    text = unread.take(_certain_length(unread.text))
    if unread.is_complete:
        return text, "</parameter>" in unread.take(len(unread.text))
    return text, False


def _certain_length(text: str) -> int:
    """Return the length of a text without an end that may yet become one of `_ENDINGS`, or the line break before it."""
    last_tag = text.rfind("<")
    for start in text.rfind("<", 0, max(last_tag, 0)), last_tag:
        tail = re.sub(f">{_SPACE}", ">", text[start:])
        if start >= 0 and any(ending.startswith(tail) for ending in _ENDINGS):
            return len(text[:start].removesuffix("\n"))
    return len(text.removesuffix("\n"))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
