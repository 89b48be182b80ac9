"""Tool calls in tags, as Qwen3.5 writes them: how they are read, and what their grammar allows."""

import json
import re
from datetime import date
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tests.support.grammars import Language
from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.schema.document import Document
from trifocal_router.structured.tool_formats.base import Functions, Unread
from trifocal_router.structured.tool_formats.qwen_xml import QwenXmlFormat
from trifocal_router.structured.tool_parser import ToolCallParser
from trifocal_router.structured.tools import Tools

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def call(name="f", /, **texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def one(schema, **others):
    return {"properties": {"x": schema}, "required": ["x"], **others}


def read(text, parameters, size=None, parallel=True, places=None):
    parser = ToolCallParser(parallel, QwenXmlFormat(), Functions({"f": {"parameters": parameters}}), places)
    size = size or len(text)
    for start in range(0, len(text), size):
        parser.add(text[start : start + size], is_last=start + size >= len(text))
    return parser.content, [(each.name, each.arguments) for each in parser.calls]


def language(parameters, is_required=True, name="f"):
    tools = [{"function": {"name": name, "parameters": parameters}}]
    if is_required:
        offer = Tools(tools, tools, parallel=False)
    else:
        offer = Tools([*tools, {"function": {"name": "loose"}}], strict_names=frozenset({name}))
    return Language(offer.grammar(lambda tag: list(tag.encode()), 64, QwenXmlFormat()))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("12", "True", "None", '{"a": 1}', '"q"', "", "\n a\\\n\n", "é<b> </")),
        (STRING, "a\n</parameter>\nb</function>", "a\n</parameter>\nb</function>"),
        (INTEGER, "-12", -12),
        (INTEGER, " 3.0 ", 3),
        (INTEGER, "9" * 30, int("9" * 30)),
        (INTEGER, "many", "many"),
        ({"type": "number"}, "1e-07", 1e-7),
        ({"type": "number"}, "NaN", "NaN"),
        *(({"type": "boolean"}, text, text in "True true") for text in ("True", "true", "False", "false")),
        ({"type": "array"}, '[1, "a\\n", null]', [1, "a\n", None]),
        ({"type": "array"}, "[1, NaN]", "[1, NaN]"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "Nonet", "Nonet"),
        ({"anyOf": [STRING, NULL]}, "7", "7"),
        (STRING | {"nullable": True}, "null", None),
        ({"anyOf": [STRING, INTEGER]}, "7", 7),
        ({"anyOf": [STRING, INTEGER]}, "007", "007"),
        ({"oneOf": [STRING, INTEGER]}, "7.5", "7.5"),
        ({"anyOf": [STRING, {"type": "array"}]}, "[draft] a", "[draft] a"),
        ({"enum": ["1", 2, "None", None]}, "1", "1"),
        ({"enum": ["1", 2, "None", None]}, "2", 2),
        ({"enum": ["1", 2, "None", None]}, "None", "None"),
        ({"$ref": "#/$defs/zip"}, "12345", "12345"),
        ({"allOf": [{"$ref": "#/$defs/zip"}], "description": "A zip code"}, "12345", "12345"),
        ({"$ref": "#/properties/x"}, "5", 5),
        ({"$ref": "#/properties/x/list/1", "list": [INTEGER, STRING]}, "5", "5"),
        *(({"$ref": f"#/properties/x/list/{step}", "list": [STRING]}, "5", 5) for step in ("1", "-1", "00")),
        ({}, "[true]", [True]),
        ({"type": 3, "anyOf": "x"}, "word", "word"),
    ],
    ids=str,
)
def test_a_value_is_typed_by_its_schema(schema, text, value):
    for size in 1, 3, None:
        content, [(name, arguments)] = read(call(x=text), one(schema, **{"$defs": {"zip": STRING}}), size)
        assert (content, name, json.dumps(json.loads(arguments))) == ("", "f", json.dumps({"x": value}))


PAIR = {"properties": {"a": STRING, "b": INTEGER}}
ANSWERS = [
    (f"Look.\n\n{call(a=1, b=2)}\n{call('g')}\n", "Look.", [("f", '{"a": "1", "b": 2}'), ("g", "{}")]),
    ("<tool_call><function=f><parameter=a>x</parameter></function></tool_call>", "", [("f", '{"a": "x"}')]),
    ("<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>", "", [("f", '{"a": "x"}')]),
    ("<tool_call>\n<function=f>\n<parameter=b>\n1\n</parameter>\n</tool_call>Done", "Done", [("f", '{"b": 1}')]),
    ("<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</fun", "", [("f", '{"a": "x"')]),
    ("<tool_call>\n<function=f>\n<parameter=a>\nx y", "", [("f", '{"a": "x y')]),
    ("<tool_call>\n<function=f>\n<parameter=a</function>\n</tool_call>", "", [("f", "{}")]),
    (call(**{"a" * 256: 1, "b" * 257: 2}), "", [("f", json.dumps({"a" * 256: 1}))]),
    ("So <tool_call>nonsense</tool_call> then", "So <tool_call>nonsense</tool_call> then", []),
    ("<tool_call>\n<function=f", "<tool_call>\n<function=f", []),
]


@pytest.mark.parametrize(("text", "content", "calls"), ANSWERS)
def test_calls_are_read_the_same_however_the_text_arrives(text, content, calls):
    for size in range(1, len(text) + 1):
        assert read(text, PAIR, size) == (content, calls)


def test_only_the_first_call_is_kept_unless_calls_may_be_parallel():
    assert read(call(b=1) + call(b=2), PAIR, parallel=False) == ("", [("f", '{"b": 1}')])


PIECES = st.sampled_from(["\n", " ", "<", "</", "</parameter>x", "</function>", '"', "\\", "é", "7", "<tool_call>"])


@given(st.lists(PIECES).map("".join), st.integers(1, 20))
def test_a_string_comes_back_as_it_was_written(text, size):
    _, [(_, arguments)] = read(call(a=text, b=1), PAIR, size)
    assert json.loads(arguments) == {"a": text, "b": 1}


@pytest.mark.parametrize("schema", [STRING, {"anyOf": [STRING, NULL]}], ids=str)
def test_a_string_is_streamed_before_its_end(schema):
    parser = ToolCallParser(True, QwenXmlFormat(), Functions({"f": {"parameters": one(schema)}}))
    parser.add("<tool_call>\n<function=f>\n<parameter=x>\nA long\nlet", is_last=False)
    assert parser.calls[0].arguments == '{"x": "A long\\nlet'


@pytest.mark.parametrize(
    ("start", "piece"),
    [("", "<parameter="), ("", "text"), ("<parameter=", "name"), ("<parameter=x>a</parameter>", "    ")],
)
def test_text_that_runs_on_is_not_read_again_with_each_token(start, piece):
    unread = Unread(f"<tool_call><function=f>{start}")
    reading = QwenXmlFormat().read_call(unread, Functions({}))
    for _ in range(200):
        unread.text += piece
        list(iter(reading.__next__, None))  # until it needs more
        assert len(unread.text) < 300


@pytest.mark.parametrize(
    ("parameters", "names"),
    [
        ({"anyOf": [one(STRING) for _ in range(100)]}, ["x", "x", *(f"unlisted{index}" for index in range(50))] * 2),
        ({"anyOf": [{"properties": {str(index): STRING}} for index in range(1000)]}, list(map(str, range(50)))),
    ],
    ids=["repeated", "too wide"],
)
def test_a_schema_is_not_gone_through_again_for_each_call(monkeypatch, parameters, names):
    visits = []
    monkeypatch.setattr(Document, "target", lambda _, schema: visits.append(schema))
    _, calls = read("".join(call(**{name: "a"}) for name in names), parameters)
    assert len(calls) == len(names) and len(visits) < 1000


class Colour(Enum):
    RED = "red"
    NONE = "None"


class Node(BaseModel):
    size: Annotated[int, Field(ge=3, le=9)]
    next: "Node | None" = None


class Order(BaseModel):
    colour: Colour | None
    day: date
    code: Annotated[str, Field(pattern=r"^[A-C]\d$|^none$")]
    note: Annotated[str, Field(min_length=2, max_length=4)] | None = None
    count: Annotated[int, Field(ge=10, le=99)] | Annotated[str, Field(pattern=r"^[\dx]{1,2}$")]
    mixed: Literal["1", 2, True]
    tags: Annotated[list[Literal["a", "b"]], Field(max_length=2)] | Annotated[str, Field(pattern=r"^[\[\]1]{1,3}$")]
    node: Node | None = None
    ratio: Annotated[float, Field(ge=0, le=1)] = 0
    flag: bool = False


SCHEMAS = {
    "pydantic": Order.model_json_schema(),
    "a reference at the top": Node.model_json_schema(),
    "a union at the top": {"anyOf": [one({"const": "5"}), one({"const": 6}), {"properties": {"y": NULL}}]},
    "joined": {"allOf": [one({"type": ["string", "null"]}), one({"maxLength": 1, "pattern": "[0-9]"})]},
    "other names": one({"type": "boolean"}, additionalProperties={"enum": [1, "z"]}),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_call_that_the_grammar_allows_is_read_as_arguments_that_fit(name):
    schema = SCHEMAS[name]
    answers = language(schema).answers(12 if name == "other names" else 40)
    assert len(set(answers)) > 2
    for answer in answers:
        content, [(_, arguments)] = read(answer, schema)
        assert content == ""
        jsonschema.validate(json.loads(arguments), schema, format_checker=jsonschema.FormatChecker(["date"]))


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (STRING, ["", 'a\n"b" <c>\n', "네"], ["a</parameter>"]),
        ({"type": "boolean"}, ["True", "false"], ["None", "1"]),
        ({"anyOf": [INTEGER, NULL]}, ["None", "null", "-3"], ["", "1.5", "a"]),
        ({"anyOf": [INTEGER | {"minimum": 5}, STRING]}, ["7", "1.5", "7 up", "x\n1"], ["1"]),
        ({"anyOf": [{"type": "array", "items": INTEGER}, STRING]}, ["[1, 2]", "a [1]"], ['["a"]']),
        ({"anyOf": [STRING | {"maxLength": 60_000}, NULL]}, ["None", "Nonet"], []),
        ({"type": "object"}, ['{"a": {"b": null}}'], ["{'a': 1}"]),
        ({"enum": ["a", "ab", "a b"]}, ["a", "ab", "a b"], ['"a"', "b"]),
        (STRING | {"pattern": "b+c"}, ["abbcd"], ["ac"]),
        (STRING | {"pattern": r"(^a[|)]$)|(^\$/)"}, ["a|", "a)", "$/x"], ["a|x", "x$/"]),
        (STRING | {"format": "duration"}, ["P1DT2H"], ["P"]),
        (STRING | {"format": "hostname"}, ["a-b.c"], ["-a"]),
        (STRING | {"format": "uuid4"}, ["12345678-1234-4234-8234-123456789abc"], ["1"]),
    ],
    ids=str,
)
def test_the_grammar_allows_what_the_template_writes(schema, allowed, refused):
    calls = language(one(schema))
    assert [text for text in allowed + refused if call(x=text) in calls] == allowed


def test_required_parameters_are_there_and_unlisted_ones_are_not():
    calls = language({"properties": {"a": STRING, "b": INTEGER, "c": False}, "required": ["b"]})
    assert call(b=1) in calls and call(a="x", b=1) in calls
    assert not any(each in calls for each in (call(a="x"), call(b=1, c=1), call(b=1, d=1), call("g", b=1)))
    assert call() in language(None) and call(a=1) not in language(None)
    assert call(a=1, b="x") in language({"type": "object"})


def test_beside_a_strict_tool_text_and_other_tools_are_free():
    answers = language(one(INTEGER), is_required=False)
    assert "No call." in answers and f"Well.\n{call(x=1)}\n{call('loose', y='z')}" in answers
    assert call(x="a") not in answers and call("other") not in answers


def test_repeats_leave_a_set():
    schema = one({"type": "array", "items": STRING, "uniqueItems": True})
    text = call(x='["a", "a", "b"]')
    assert read(text, schema, 2, places=language(schema).places) == ("", [("f", '{"x": ["a", "b"]}')])


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (one(STRING | {"not": {"const": "a"}}), "`x` in the parameters of `f`: `not` cannot be enforced"),
        (one(STRING | {"format": "isbn"}), "`x` in the parameters of `f`: `format`"),
        ({"patternProperties": {"^a": STRING}}, "`patternProperties` cannot be enforced in this model's format"),
        ({"properties": {"a>b": STRING}}, "the property 'a>b' has a name with `>`"),
        ({"properties": {"a<b": STRING}}, "the property 'a<b' has a name with"),
        ({"properties": {"a" * 257: STRING}}, "has a name of more than 256 characters"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(parameters, cause):
    with pytest.raises(InvalidRequestError, match=re.escape(cause)):
        language(parameters)


def test_a_name_cannot_break_out_of_the_grammar():
    name = 'a" | /.*/ %json {'
    assert call(name, **{name: 1}) in language({"properties": {name: INTEGER}}, name=name)
    with pytest.raises(InvalidRequestError, match="the tool 'a>' has a name"):
        language({}, name="a>")
