"""Grammars are tried in a real worker process, with a vocabulary of bytes and, in the slow tests, with Qwen's."""

import datetime
import json
import uuid
from typing import Annotated, Any, Literal

import pytest
from llguidance import LLTokenizer
from pydantic import BaseModel, Field
from tokenizers import models

from tests.support.grammars import byte_level_json, byte_tokenizer_json
from trifocal_proto.grammars import compile_grammar, grammar_error
from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured import trial
from trifocal_router.structured.formats import Format
from trifocal_router.structured.tools import Tools
from trifocal_router.structured.trial import GrammarTrials, TrialTimeoutError

AMPLE_SECONDS = 60


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=120.5)


class Person(BaseModel):
    id: uuid.UUID
    name: str = Field(min_length=1, max_length=80)
    born: datetime.date | None = None
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    notes: dict[str, Any]
    friends: list["Person"] = []


def of_schema(schema):
    return Format(schema).grammar(64)


def of_regex(regex):
    return Format(regex=regex).grammar(64)


def optional_properties(count, kind="integer"):
    return {"type": "object", "properties": {f"property_{index}": {"type": kind} for index in range(count)}}


def ordinary_grammars():
    formats = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
    schemas = {name: {"type": "array", "items": {"type": "string", "format": name}} for name in formats}
    schemas |= {
        "pydantic": Person.model_json_schema(),
        "any object": {"type": "object"},
        "anything": {},
        "constant": {"const": 1},
        "enum": {"enum": [f"label {index * 7919}" for index in range(2000)]},
        "long string": {"type": "string", "minLength": 200, "maxLength": 5000},
        "pattern": {"type": "string", "pattern": r"^[A-Z]{2}-\d{3,6}( \w+)?$"},
        "unanchored pattern": {"type": "string", "pattern": "cat|dog", "maxLength": 100},
        "multiples": {"type": "array", "items": {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 999}},
        "prices": {"type": "array", "items": {"type": "number", "multipleOf": 0.01, "minimum": 0}},
        "boxes": {"type": "array", "items": {"type": "array", "items": {"type": "number"}, "maxItems": 4}},
        "recursion": {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"$ref": "#"}}]},
        "optional": optional_properties(50, "string"),
    }
    regexes = ["", "yes|no", r"\d{4}-\d\d-\d\d", r"[\w.+-]+@\w+\.\w{2,}", r"(\w+ ){1,50}\w+\.", r"[\w\s]{1,500}"]
    regexes += [r"(?s).*Answer: [A-D]", r"(- [^\n]{1,80}\n){3,5}", r"\s+", r"[一-龥]{2,40}", r"(?i)https?://\S+"]
    functions = [{"name": f"tool_{index}", "parameters": Person.model_json_schema()} for index in range(8)]
    offered = [{"function": function} for function in functions]
    return {
        **{name: of_schema(schema) for name, schema in schemas.items()},
        **{regex: of_regex(regex) for regex in regexes},
        "tools": Tools(offered, offered).grammar(lambda tag: list(tag.encode()), 64),
    }


@pytest.fixture(scope="module")
def trials():
    trials = GrammarTrials(byte_tokenizer_json, 259, [258])
    yield trials
    trials.close()


@pytest.fixture(scope="module")
def real_tokenizer_json(real_metadata):
    folder = real_metadata("Qwen2-VL-2B-Instruct")
    return byte_level_json(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))


async def test_ordinary_grammars_pass_and_are_measured(trials):
    for name, grammar in ordinary_grammars().items():
        result = await trials.run(grammar, AMPLE_SECONDS)
        assert result.memory_bytes >= 64 << 10, name


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (of_schema({"type": "date"}), "date"),
        (of_schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (of_regex("a(?=b)"), "look-around"),
    ],
)
async def test_an_invalid_grammar_is_refused_on_one_line(trials, grammar, cause):
    with pytest.raises(InvalidRequestError, match=rf"^grammar is not valid: .*{cause}.*$"):
        await trials.run(grammar, AMPLE_SECONDS)


async def test_a_grammar_that_overflows_the_stack_is_refused_and_the_next_passes(trials):
    chain = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(3000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d3000": {"type": "integer"}}}
    with pytest.raises(InvalidRequestError, match="grammar is not valid: it is too deeply nested or too complex"):
        await trials.run(of_schema(schema), AMPLE_SECONDS)
    await trials.run(of_regex("yes|no"), AMPLE_SECONDS)


async def test_a_grammar_that_needs_too_much_memory_is_refused(trials, monkeypatch):
    monkeypatch.setattr(trial, "_MEMORY_BYTES", 12 << 20)
    with pytest.raises(InvalidRequestError, match="grammar is not valid: it needs more than 12 MiB"):
        await trials.run(of_schema(optional_properties(20_000)), AMPLE_SECONDS)


async def test_a_grammar_that_gives_up_inside_an_answer_is_refused(trials):
    inner = optional_properties(1500) | {"additionalProperties": False}
    grammar = of_schema({"type": "object", "properties": {"inner": inner}, "required": ["inner"]})
    assert not grammar_error(compile_grammar(LLTokenizer(byte_tokenizer_json(), 259, [258]), grammar))
    with pytest.raises(InvalidRequestError, match="grammar is not valid: it is too complex to follow"):
        await trials.run(grammar, AMPLE_SECONDS)


async def test_a_trial_that_is_out_of_time_passes_with_more(trials):
    grammar = of_schema(optional_properties(600))
    with pytest.raises(TrialTimeoutError):
        await trials.run(grammar, 0.001)
    await trials.run(grammar, AMPLE_SECONDS)


@pytest.mark.slow
async def test_ordinary_grammars_pass_with_a_real_vocabulary(real_tokenizer_json):
    trials = GrammarTrials(lambda: real_tokenizer_json, 151936, [151645])
    try:
        results = {name: await trials.run(grammar, AMPLE_SECONDS) for name, grammar in ordinary_grammars().items()}
    finally:
        trials.close()
    assert results["pydantic"].growth_bytes == results["any object"].growth_bytes == 0
    assert results[r"[\w\s]{1,500}"].growth_bytes > 100 << 20


@pytest.mark.slow
def test_a_thousand_optional_properties_are_followed_to_the_end(real_tokenizer_json):
    tokenizer = LLTokenizer(real_tokenizer_json, 151936, [151645])
    for kind, value in [("integer", 12), ("string", "some text")]:
        for others in [{}, {"additionalProperties": False}]:
            matcher = compile_grammar(tokenizer, of_schema(optional_properties(1000, kind) | others))
            answer = json.dumps({f"property_{index}": value for index in (0, 1, 2, 500, 999)})
            for token_id in tokenizer.tokenize_str(answer):
                matcher.compute_bitmask()
                matcher.consume_token(token_id)
            assert grammar_error(matcher) == ""
            assert matcher.is_accepting()
