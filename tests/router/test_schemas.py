"""Schemas as pydantic, zod and OpenAPI write them. pydantic is the oracle for its own."""

import datetime
import enum
import ipaddress
import json
import uuid
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import Field, TypeAdapter

from tests.support.grammars import Language
from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.tool_parser import ToolCallParser
from trifocal_router.structured.tools import Tools


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Point(pydantic.BaseModel, frozen=True, extra="forbid"):
    x: Literal[0, 1]
    tags: frozenset[str]


DIGIT = Annotated[int, Field(ge=0, le=9)]
STRINGS = {"type": "array", "items": {"type": "string"}}
SET = STRINGS | {"uniqueItems": True}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"  # how pydantic 2.12 begins its patterns for decimals


def of_schema(schema):
    return Language(structured_outputs={"json": schema, "disable_any_whitespace": True})


def of_type(annotation):
    return of_schema(TypeAdapter(annotation).json_schema())


def of_tools(**parameters):
    tools = [{"function": {"name": name, "parameters": schema}} for name, schema in parameters.items()]
    return Language(Tools(tools, tools).grammar(lambda tag: list(tag.encode()), 64))


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (Path, "/a b/é.txt"),
        (bytes, "any text"),
        (pydantic.SecretStr, "any text"),
        (pydantic.UUID1, "c232ab00-9414-11ec-b3c8-9f6bdeced846"),
        (pydantic.UUID4, "919108f7-52d1-4320-9bac-f847db4148a8"),
        (pydantic.UUID7, "017F22E2-79B0-7CC3-98C4-DC0C0C07398F"),
        (pydantic.Base64Bytes, "+/8="),
        (pydantic.Base64UrlBytes, "-_8="),
        (pydantic.IPvAnyAddress, "fe80::1"),
        (pydantic.IPvAnyInterface, "10.1.2.3/8"),
        (pydantic.IPvAnyNetwork, "2001:db8::/32"),
        (ipaddress.IPv4Network, "172.16.0.0/12"),
        (ipaddress.IPv6Network, "fe80::/10"),
        (ipaddress.IPv6Interface, "::1/64"),
        (Annotated[Fraction, pydantic.WithJsonSchema({"type": "string", "format": "fraction"})], "-3/4"),
        (dict[Colour, DIGIT], {"red": 1, "blue": 2}),
        (dict[Level, bool], {"2": True}),
        (dict[Literal["a"], dict[Colour, bool]], {"a": {"green": False}}),
        (dict[uuid.UUID, bool], {"919108f7-52d1-4320-9bac-f847db4148a8": True}),
        (dict[datetime.time, bool], {"23:59:00Z": True}),
        (dict[Path, bool], {"any text": True}),
        (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"ab": True}),
        (set[Colour], ["blue", "red", "green"]),
        (Annotated[set[Colour], Field(min_length=2)], ["blue", "red"]),
        (set[bool] | None, [True, False]),
        (set[DIGIT], [9, 3, 4]),
        (set[Point], [{"x": 1, "tags": ["b", "a"]}]),
    ],
    ids=str,
)
def test_pydantic_reads_every_answer_under_its_schema(annotation, example):
    language = of_type(annotation)
    assert compact(example) in language
    adapter = TypeAdapter(annotation)
    for answer in language.answers(15):
        value = adapter.validate_json(answer)
        if isinstance(value, set):
            assert len(value) == len(json.loads(answer)), answer


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "string", "nullable": True}, [None, "a"], [1]),
        ({"type": "string", "nullable": False}, ["a"], [None]),
        ({"type": "string", "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"const": 1, "x-nullable": True}, [None, 1], [2]),
        ({"oneOf": [{"type": "integer"}, {"type": "boolean"}], "nullable": True}, [None, 1], ["a"]),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": {"type": "integer"}}}, [None, 1], ["a"]),
        ({"allOf": [{"$ref": "#/$defs/a"}], "nullable": True, "$defs": {"a": {"const": 1}}}, [None, 1], [2]),
        (
            {"$ref": "#/components/a", "components": {"a": {"items": {"type": "integer", "nullable": True}}}},
            [[None, 1]],
            [["a"]],
        ),
        (
            {"properties": {"nullable": {"const": {"nullable": True}}, "title": {"type": "integer"}}},
            [{"nullable": {"nullable": True}, "title": 1}],
            [{"nullable": None}, {"title": "a"}],
        ),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [1]),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}}, [{"a": 1}], [{"a": 2}]),
        ({"propertyNames": {"type": "string", "pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
        ({"propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]}, [{"a": 1, "b": 1}], [{"a": 1}]),
        ({"properties": {"a": True}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
        ({"type": "string", "format": "cuid", "pattern": "^c[a-z]{2}$"}, ["cab"], ["ab"]),
        ({"type": "string", "format": "int64"}, ["-12"], ["a"]),
        ({"type": "integer", "format": "int32", "example": 1, "xml": {}}, [12], ["12"]),
        ({"type": "string", "format": "url"}, ["https://a.b/c"], ["a b"]),
        ({"type": "string", "format": "uri-reference"}, ["../a?b#c"], ["a b"]),
        ({"type": "string", "format": "name-email"}, ["A B <a@b.org>"], ["a"]),
        ({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a.]*@$"}, ["a.a@"], [".a@", "a..a@"]),
        ({"type": "string", "pattern": DECIMAL + r"\d*\.?\d*$"}, ["-1.5", ".5"], ["", "-.", "1a"]),
        (
            {"type": "string", "pattern": DECIMAL + r"(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)"},
            ["12", "12.30"],
            ["123", "1.23"],
        ),
        (
            {"type": "string", "pattern": DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)"},
            ["123", "1.23"],
            ["1234", "12.34"],
        ),
        (STRINGS | {"uniqueItems": False}, [["a", "a"]], [[1]]),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
            [[], [3, 1], [2, 3, 1]],
            [[1, 1], [1, 2, 1], [4]],
        ),
    ],
)
def test_a_schema_allows_what_it_means(schema, allowed, forbidden):
    language = of_schema(schema)
    assert [value for value in allowed + forbidden if compact(value) in language] == allowed


@pytest.mark.parametrize(
    ("schema", "written", "sent"),
    [
        (SET, '["a", "b,]\\"", "a" , "\\u0061", "b,]\\"","c"]', '["a", "b,]\\"","c"]'),
        (SET, "[ ]", "[ ]"),
        (SET, '["a", "a", "cut sh', '["a", "cut sh'),
        ({"uniqueItems": True}, "[1,1.0,true,[1,1],[1,1],{},[],1e0]", "[1,true,[1,1],{},[]]"),
        ({"uniqueItems": True}, '[{"a":1,"b":2},{"b":2,"a":1}]', '[{"a":1,"b":2}]'),
        ({"items": SET, "uniqueItems": True}, '[["a","a"],["a"],["b"]]', '[["a"],["b"]]'),
        ({"prefixItems": [STRINGS], "items": SET}, '[["a","a"],["a","a"]]', '[["a","a"],["a"]]'),
        (
            {"properties": {"list": STRINGS, "next": {"$ref": "#"}}, "additionalProperties": SET},
            '{"list":["a","a"],"next":{"list":["a","a"],"set":["a","a"]},"set":["a","a"]}',
            '{"list":["a","a"],"next":{"list":["a","a"],"set":["a"]},"set":["a"]}',
        ),
    ],
)
def test_repeats_are_left_out_of_sets_alone(schema, written, sent):
    for step in 1, 4, 1000:
        assert of_schema(schema).filtered(written, step) == sent


def test_a_set_that_ends_with_too_few_different_items_is_an_error():
    language = of_schema({"properties": {"tags": SET | {"minItems": 2}}})
    assert language.filtered('{"tags":["a","a","b"]}') == '{"tags":["a","b"]}'
    with pytest.raises(InvalidRequestError, match=r"`tags` in the schema: .*`uniqueItems`.*`minItems`"):
        language.filtered('{"tags":["a","a"]}')


def test_the_parameters_of_tools_are_read_alike():
    def call(name, arguments):
        return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

    language = of_tools(
        keep={"properties": {"a": STRINGS | {"nullable": True}}, "nullable": True}, drop={"properties": {"a": SET}}
    )
    assert call("keep", '{"a": null}') in language and call("keep", "null") not in language
    twice = '{"a": ["x", "x"]}'
    parser = ToolCallParser(parallel=True, places=language.places)
    parser.add(f'A lone " or [.\n{call("drop", twice)}\n{call("keep", twice)}', is_last=True)
    assert [each.arguments for each in parser.calls] == ['{"a": ["x"]}', twice]
    with pytest.raises(InvalidRequestError, match=r"^`a` in the parameters of `second`: `not` cannot be enforced$"):
        of_tools(first={}, second={"properties": {"a": {"not": {"const": 1}}}})


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"not": {"const": 1}}, "`not` cannot be enforced"),
        ({"contains": {"const": 1}, "minContains": 2}, "`contains` and `minContains` cannot be enforced"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "`propertyNames` cannot be enforced"),
        ({"type": "string", "format": "zoneinfo"}, "`format`: .*zoneinfo"),
        ({"type": "string", "pattern": "a(?=b)"}, "`pattern`: .*look-around"),
        ({"type": "date"}, "`type`: .*date"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "`minimum` and `maximum`: "),
        ({"type": "string", "maxLength": "3"}, "`maxLength`: "),
        ({"$ref": "#/$defs/missing"}, "`.ref`: .*missing"),
        ({"$ref": "other.json"}, "`.ref`: .*other.json"),
        ({"anyOf": [SET, STRINGS]}, "`uniqueItems` cannot be enforced for only some"),
    ],
)
def test_a_refusal_names_the_property_and_the_keyword(wrong, cause):
    line = {"type": "object", "properties": {"fine": {"type": "string"}, "code": wrong}, "required": ["code"]}
    lines = {"type": "array", "items": {"$ref": "#/$defs/Line"}, "minItems": 1}
    schema = {"type": "object", "properties": {"lines": lines}, "required": ["lines"], "$defs": {"Line": line}}
    with pytest.raises(InvalidRequestError, match=rf"^`lines\[\].code` in the schema: {cause}"):
        of_schema(schema)


def test_a_definition_that_is_not_used_may_hold_anything():
    assert "1" in of_schema({"type": "integer", "$defs": {"a": {"not": {"const": 1}}, "b": SET}})
