"""vLLM's fields for structured output, and the grammars that they take."""

import itertools
import json
import re

import openai
import pytest

from tests.support.grammars import Language
from trifocal import BeamSearchParams, SamplingParams, StructuredOutputsParams
from trifocal.offline.params import translate
from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.formats import Format
from trifocal_router.structured.guided import read_format

PAIR = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
AWKWARD = ['say "hi"', "back\\slash\\", "a<|im_end|>b", "<|im_start|>", "x|y", "e\u0301", "\0\x7f\n/😀", ""]


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("json", PAIR, Format(PAIR)),
        ("json", '{"type": "null"}', Format({"type": "null"})),
        ("regex", "", Format(regex="")),
        ("choice", ["a", "b"], Format(choices=("a", "b"))),
        ("grammar", 'root ::= "a"', Format(rules='root ::= "a"')),
    ],
)
def test_each_spelling_of_a_constraint_gives_the_same_format(key, value, expected):
    assert read_format({"structured_outputs": {key: value}, "response_format": {"type": "text"}}) == expected
    assert read_format({f"guided_{key}": value, "guided_decoding_backend": "outlines"}) == expected
    for params in [
        SamplingParams(structured_outputs=StructuredOutputsParams(**{key: value})),
        SamplingParams(guided_decoding={key: value}),
        BeamSearchParams(2, 9, structured_outputs={key: value}),
    ]:
        assert translate(params).format == expected


def test_a_schema_beside_json_object_is_not_dropped():
    assert read_format({"response_format": {"type": "json_object", "schema": PAIR}}) == Format(PAIR)


def test_settings_that_ask_for_nothing_give_no_format():
    defaults = {"json": None, "json_object": False, "disable_any_whitespace": False, "_backend": None}
    assert read_format({"structured_outputs": defaults, "guided_json": None}) is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "`guided_regex` and `guided_choice`"),
        (
            {"structured_outputs": {"json": {}, "regex": "a"}},
            "`structured_outputs.json` and `structured_outputs.regex`",
        ),
        ({"response_format": {"type": "json_object"}, "guided_json": {}}, "`response_format` and `guided_json`"),
        ({"guided_choice": []}, "`guided_choice`"),
        ({"guided_choice": "ab"}, "`guided_choice`"),
        ({"guided_choice": ["a", 1]}, "`guided_choice`"),
        ({"guided_choice": ["\ud800"]}, "`guided_choice`"),
        ({"guided_grammar": " "}, "`guided_grammar`"),
        ({"guided_regex": 1}, "`guided_regex`"),
        ({"guided_json": "{"}, "`guided_json`"),
        ({"guided_whitespace_pattern": " ", "guided_regex": "a"}, "`guided_whitespace_pattern`"),
        ({"guided_decoding_backend": "xgrammar:disable-any-whitespace"}, "`guided_decoding_backend`"),
        ({"structured_outputs": "json"}, "`structured_outputs`"),
        ({"structured_outputs": {"schema": {}}}, "`structured_outputs.schema`"),
        ({"structured_outputs": {"json_object": "yes"}}, "`structured_outputs.json_object`"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "`structured_outputs.structural_tag`"),
        ({"structural_tag": "{}"}, "`structural_tag`"),
        ({"response_format": {"type": "structural_tag"}}, "`structural_tag`"),
        ({"guided_json": {}, "guided_whitespace_pattern": "("}, "`whitespace_pattern`"),
        ({"guided_grammar": 'answer ::= "a"'}, "no rule named `root`"),
        ({"guided_grammar": 'root ::= "a"\n  | other'}, "line 2, at `other`: there is no such rule"),
        ({"guided_grammar": 'root ::= ("a"'}, "never closed"),
        ({"guided_grammar": 'root ::= "a"\nroot ::= "b"'}, "defined twice"),
        ({"guided_grammar": r"root ::= [\d]"}, "no escape"),
        ({"guided_grammar": 'root ::= "a" ; "b"'}, "at `;`"),
        ({"guided_grammar": 'start: "a"\n  | b\nb: other'}, 'line 3: .*"other"'),
        ({"guided_grammar": "start: a\na[temperature=2]: /.*/"}, "`temperature`"),
        ({"guided_grammar": 'start: %json {"type": "array", "uniqueItems": true}'}, "`uniqueItems`"),
        ({"guided_grammar": '{"grammars": [{"lark_grammar": "start: /a/"}]}'}, "it is JSON"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Language(**fields)


def test_a_choice_is_text():
    assert set(Language(guided_choice=AWKWARD).answers(100)) == set(AWKWARD)
    for choice in AWKWARD:  # alone, all of it is forced
        assert Language(guided_choice=[choice]).answers(1) == [choice]


def test_the_spelling_of_a_special_token_is_text_in_every_format():
    assert Language(guided_json={"const": "a<|im_end|>"}).answers(1) == ['"a<|im_end|>"']
    for fields in [
        {"guided_regex": r"a<\|im_end\|>b"},
        {"guided_grammar": 'root ::= "a<" "|im_end|>b"'},
        {"guided_grammar": 'start: "a<|im_end|>b"'},
    ]:
        assert Language(**fields).answers(1) == ["a<|im_end|>b"]


def test_the_options_of_json_take_effect():
    texts = ['{"a":1}', '{"a": 1}', '{"a":\t1}', '{"a":1,"b":2}']
    for options, expected in [
        ({}, [True, True, True, True]),
        ({"disable_any_whitespace": True}, [True, False, False, True]),
        ({"whitespace_pattern": ""}, [True, False, False, True]),
        ({"whitespace_pattern": " ?"}, [True, True, False, True]),
        ({"disable_additional_properties": True}, [True, True, True, False]),
    ]:
        language = Language(structured_outputs={"json": PAIR, **options})
        assert [text in language for text in texts] == expected, options
    assert "[]" not in Language(structured_outputs={"json_object": True})


@pytest.mark.parametrize(
    ("grammar", "regex"),
    [
        ('# first\nroot ::= "a" # one\n  | "b"\n      "é"', "a|bé"),
        (r'root ::= "\u00e9" [\u00e0-\u00ff]? "\x61"*', "é[à-ÿ]?a*"),
        ("root ::= . .?", "(?s)..?"),
        (r"root ::= [^a\n] [-&&]? [a\-b]?", r"[^a\n][-&]?[ab-]?"),
        ('root ::= ( | "a") b-or-none\nb-or-none ::= "b" |', "a?b?"),
        ("root ::= start 'a' Start{ 1, }\nstart ::= [ab]+\nStart ::= '-'", "[ab]+a-+"),
        ('root ::= "a" root "b" | ""', "|ab|aabb"),
        ('root ::= root "-" item | item\nitem ::= "a"{1,2}', "aa?(-aa?)*"),
        ('?start: "a" tail\ntail: /[b-]/*  // it\'s Lark', "a[b-]*"),
        ("answer: 'a' rest\nrest: \"b\" | '-'", "a[b-]"),
    ],
)
def test_a_grammar_allows_what_its_regex_does(grammar, regex):
    language = Language(guided_grammar=grammar)
    for length in range(4):
        for text in map("".join, itertools.product("ab-é\n&", repeat=length)):
            assert (text in language) == bool(re.fullmatch(regex, text)), text


def ask(server, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "seed": 0}
    return server.http.post("/v1/chat/completions", json=body | fields)


def texts(response):
    return [choice["message"]["content"] for choice in response.raise_for_status().json()["choices"]]


def test_the_fields_shape_a_servers_answers(server):
    assert set(texts(ask(server, guided_choice=AWKWARD[:3], n=8))) <= set(AWKWARD[:3])
    assert texts(ask(server, structured_outputs={"choice": ["a<|im_end|>b"]})) == ["a<|im_end|>b"]
    options = {"disable_any_whitespace": True, "disable_additional_properties": True}
    assert texts(ask(server, guided_json=PAIR, structured_outputs=options)) == ['{"a":1}']
    body = {"prompt": "Hi", "max_tokens": 20, "guided_grammar": r'root ::= "\u00e9" [0-9]{3}'}
    assert re.fullmatch(r"é\d{3}", server.http.post("/v1/completions", json=body).json()["choices"][0]["text"])

    refusal = ask(server, guided_json={"properties": {"code": {"not": {"const": 1}}}})
    assert refusal.status_code == 400
    assert "`code` in the schema: `not` cannot be enforced" in refusal.json()["error"]["message"]


def test_a_server_sends_no_repeats_in_a_set(server):
    digits = {"type": "array", "items": {"type": "string", "pattern": "^[01]$"}, "maxItems": 6}
    settings = {"n": 4, "guided_whitespace_pattern": ""}
    lists = [json.loads(text) for text in texts(ask(server, guided_json=digits, **settings))]
    sets = [json.loads(text) for text in texts(ask(server, guided_json=digits | {"uniqueItems": True}, **settings))]
    assert sets == [list(dict.fromkeys(items)) for items in lists] != lists

    refusal = ask(server, guided_json=digits | {"uniqueItems": True, "minItems": 3}, **settings)
    assert refusal.status_code == 400 and "`minItems` (3)" in refusal.json()["error"]["message"]
    assert texts(ask(server, guided_regex="yes")) == ["yes"]


def test_a_streamed_tool_call_has_no_repeats_in_a_set(server):
    digits = {"items": {"type": "string", "pattern": "^[01]$"}, "type": "array", "minItems": 1, "uniqueItems": True}
    parameters = {"properties": {"digits": digits | {"maxItems": 6}}, "required": ["digits"]}
    tool = {
        "type": "function",
        "function": {"name": "keep", "parameters": parameters | {"additionalProperties": False}},
    }
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    settings = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "seed": 0, "n": 4, "max_tokens": 900}
    with client.chat.completions.stream(**settings, tools=[tool], tool_choice=tool) as stream:
        choices = stream.get_final_completion().choices
    for choice in choices:
        assert sorted(json.loads(choice.message.tool_calls[0].function.arguments)["digits"]) in (
            ["0"],
            ["1"],
            ["0", "1"],
        )
