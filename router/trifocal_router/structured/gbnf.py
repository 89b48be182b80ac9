"""Translates GBNF, the EBNF of llama.cpp and vLLM, into Lark.

llguidance has a translator too, but it garbles `\\u00e9`, keeps `.` from matching a newline, and refuses a rule that
goes on in the next line.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from trifocal_router.errors import InvalidRequestError

_SPACE = r"(?:\s|\#[^\n]*+)"
_FIRST_RULE = re.compile(rf"{_SPACE}*+[\w-]+\s*::=")
_TOKEN = re.compile(
    rf"""(?P<space>{_SPACE}++)
    | (?P<definition>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | (?P<literal>"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')
    | (?P<characters>\[(?:\\.|[^]\\])++\]|\.)
    | (?P<repeat>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}})
    | (?P<mark>[()|])
    | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0"}


class _Token(NamedTuple):
    kind: str
    text: str
    source: str  # the whole grammar
    offset: int

    def refuse(self, reason: str) -> NoReturn:
        line = self.source.count("\n", 0, self.offset) + 1
        raise InvalidRequestError(f"line {line}, at `{self.text[:40]}`: {reason}")


def is_gbnf(text: str) -> bool:
    return _FIRST_RULE.match(text) is not None


def gbnf_to_lark(text: str) -> str:
    """Return a grammar that `is_gbnf` in Lark, or raise `InvalidRequestError`."""
    rules = _read_rules(text)
    if "root" not in rules:
        raise InvalidRequestError("it has no rule named `root`")
    regular = _regular_rules(rules)
    names = {name: f"RULE_{index}" if name in regular else f"rule_{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_translate(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(text: str) -> dict[str, list[_Token]]:
    rules: dict[str, list[_Token]] = {}
    body: list[_Token] = []
    for match in _TOKEN.finditer(text):
        assert match.lastgroup
        token = _Token(match.lastgroup, match[match.lastgroup], text, match.start())
        if token.kind == "definition":
            if token.text in rules:
                token.refuse("the rule is defined twice")
            body = rules[token.text] = []
        elif token.kind != "space":
            body.append(token)
    return rules


def _regular_rules(rules: dict[str, list[_Token]]) -> set[str]:
    """Return the rules from which no recursion can be reached. As terminals, they are matched far faster."""
    needs = {name: {token.text for token in body if token.kind == "name"} for name, body in rules.items()}
    regular: set[str] = set()
    while found := {name for name, needed in needs.items() if name not in regular and needed <= regular}:
        regular |= found
    return regular


def _translate(body: list[_Token], names: dict[str, str]) -> Iterator[str]:
    """Yield the pieces of a rule's body in Lark, where no alternative may be empty."""
    open_groups = []
    is_empty = True  # the current alternative, so far
    for token in body:
        if token.text in ("|", ")") and is_empty:
            yield '""'
        if token.text == "(":
            open_groups.append(token)
        elif token.text == ")":
            if not open_groups:
                token.refuse("nothing was opened")
            open_groups.pop()
        elif token.kind == "repeat" and is_empty:
            token.refuse("there is nothing to repeat")
        yield _translate_token(token, names)
        is_empty = token.text in ("|", "(")
    if open_groups:
        open_groups[-1].refuse("it is never closed")
    if is_empty:
        yield '""'


def _translate_token(token: _Token, names: dict[str, str]) -> str:
    match token.kind:
        case "name":
            return names.get(token.text) or token.refuse("there is no such rule")
        case "literal":
            text = "".join(_unescape(each, token) for each in _CHARACTER.findall(token.text[1:-1]))
            return lark_string(text)
        case "characters":
            return "/(?s:.)/" if token.text == "." else f"/[{_character_class(token)}]/"
        case "repeat" | "mark":
            return "".join(token.text.split())
    token.refuse("this is not GBNF")


def _character_class(token: _Token) -> str:
    """Return the inside of a class for Rust's `regex`, with each character as its number, so that none is syntax."""
    inside = token.text[1:-1]
    written = _CHARACTER.findall(inside.removeprefix("^"))
    pieces = ["^"] if inside.startswith("^") else []
    may_begin_range = False
    for index, each in enumerate(written):
        if each == "-" and may_begin_range and index + 1 < len(written):
            pieces.append("-")
            may_begin_range = False
        else:
            may_begin_range = pieces[-1:] != ["-"]
            pieces.append(f"\\x{{{ord(_unescape(each, token)):x}}}")
    return "".join(pieces)


def _unescape(written: str, token: _Token) -> str:
    """Return the character that one character, or an escape, stands for."""
    if len(written) == 1:
        return written
    if len(written) > 2:
        number = int(written[2:], 16)
        if number > 0x10FFFF or 0xD800 <= number < 0xE000:
            token.refuse(f"`{written}` is no character")
        return chr(number)
    if written[1].isalnum() and written[1] not in _ESCAPES:
        token.refuse(f"`{written}` is no escape of GBNF")
    return _ESCAPES.get(written[1], written[1])


def lark_string(text: str) -> str:
    """Return a literal of Lark that matches the text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
