"""Writes an object's schema as Lark for `<parameter=name>` tags around bare values, as in `tool_formats/qwen_xml.py`.

Numbers, arrays and objects are JSON, which llguidance holds to their schemas. A string has no quotes, so what its
schema demands is written out as a terminal, less the texts that `bare_values.py` would read as another kind.
"""

import json
import re
from copy import deepcopy
from itertools import product
from typing import Any

from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.gbnf import lark_string
from trifocal_router.structured.schema.bare_values import (
    ANY_KIND,
    BRACKETS,
    LITERALS,
    WORDS,
    BareValue,
    KindFinder,
    listed_values,
    property_schema,
)
from trifocal_router.structured.schema.document import DEFINITIONS, Document, Schema, as_list, as_object, place_name
from trifocal_router.structured.schema.strings import whole_string_regexes

MAX_NAME_LENGTH = 256
_CLOSING = lark_string("\n</parameter>\n")
_ANY_TEXT = "/(?s:.*)/"
# Under a negation this must stand for any text. Otherwise llguidance would search the whole of a long `maxLength` for
# a way on through bytes that are no UTF-8, and give up.
_ANY_BYTES = r"(~/[^\s\S]/)"
_WITHOUT_TAGS = rf"{_ANY_TEXT} & ~({_ANY_BYTES} /\x3c\/parameter>|\x3c\/function>\s*\x3c\/tool_call>/ {_ANY_BYTES})"
_JSON_TYPES = {"integer": "integer", "fraction": "number", "array": "array", "object": "object"}  # by kind
_DOCUMENT_KEYS = ("$schema", "x-guidance")
_DEFINITION = re.compile(r'"\$ref": "#/\$defs/(d\d+)"')
_MAX_FORMS = 64  # that the unions at the top of a schema give
_UNWRITTEN_KEYWORDS = ("patternProperties", "enum", "const")


def check_name(name: str, owner: str) -> None:
    if any(character in name for character in "<>\n"):
        raise InvalidRequestError(
            f"{owner} {name!r:.100} has a name with `>`, `<` or a line break, which no tag can hold"
        )
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidRequestError(f"{owner} {name!r:.100} has a name of more than {MAX_NAME_LENGTH} characters")


class TaggedParameters:
    """Writes one function's rule. The terminals that it needs are added to those of the whole grammar."""

    def __init__(self, document: Document, function: str, terminals: dict[str, str]) -> None:
        """`terminals` maps the definition of each of the grammar's terminals to its name."""
        self._document = Document(deepcopy(document.root))
        self._function = function
        self._terminals = terminals
        self._definitions = _gather_definitions(self._document)
        self._kinds = KindFinder(self._document)
        self._texts: dict[int, str] = {}  # by the id of a subschema

    def rule(self) -> str:
        return f"({' | '.join(map(self._form_rule, self._forms(self._document.root)))})"

    def _forms(self, schema: Any) -> list[list[Schema]]:
        """Return the ways to satisfy an object's schema, each as the schemas whose own keywords then all hold."""
        if not {"object"} <= self._kinds.kinds(schema):
            return []
        if not isinstance(schema, dict):
            return [[]]
        choices = [self._forms(each) for each in (self._document.target(schema), *as_list(schema.get("allOf")))]
        for keyword in "anyOf", "oneOf":
            if keyword in schema:
                choices.append([form for branch in as_list(schema[keyword]) for form in self._forms(branch)])
        forms = [[schema]]
        for choice in choices:
            if len(forms) * len(choice) > _MAX_FORMS:
                raise self._refusal(f"its unions give more than {_MAX_FORMS} forms")
            forms = [[*form, *more] for form, more in product(forms, choice)]
        return forms

    def _form_rule(self, form: list[Schema]) -> str:
        """Return the parameters in the schema's order. Others follow only if it asks for them, or lists none."""
        required = dict.fromkeys(name for schema in form for name in as_list(schema.get("required")))
        names = dict.fromkeys(name for schema in form for name in as_object(schema.get("properties"))) | required
        items = []
        for name in names:
            check_name(name, f"in {place_name(self._function, '')}, the property")
            if value := self._value_rule(form, name):
                opening = lark_string(f"<parameter={name}>\n")
                items.append(f"{opening} {value}" if name in required else f"({opening} {value})?")
            elif name in required:
                raise self._refusal(f"the required `{name}` can have no value")

        takes_others = not names or any("additionalProperties" in schema for schema in form)
        other_value = self._value_rule(form, None) if takes_others else ""
        if other_value:
            listed = f" & ~({' | '.join(map(lark_string, names))})" if names else ""
            opening = self._terminal(rf'"<parameter=" (/[^<>\n]{{1,{MAX_NAME_LENGTH}}}/{listed}) ">\n"')
            items.append(f"({opening} {other_value})*")
        self._check_keywords(form, least=len(required), most=None if other_value else len(names))
        return " ".join(items) or '""'

    def _check_keywords(self, form: list[Schema], least: int, most: int | None) -> None:
        for schema in form:
            unmet = [keyword for keyword in _UNWRITTEN_KEYWORDS if keyword in schema]
            if schema.get("minProperties", 0) > least:
                unmet.append("minProperties")
            if "maxProperties" in schema and (most is None or schema["maxProperties"] < most):
                unmet.append("maxProperties")
            if unmet:
                raise self._refusal(f"`{unmet[0]}` cannot be enforced in this model's format of calls")

    def _value_rule(self, form: list[Schema], name: str | None) -> str:
        """Return Lark for a parameter's value and closing tag, or an empty string if it can have no value."""
        demands = [property_schema(schema, name) for schema in form]
        demands = [each for each in demands if each not in (True, {})]
        if not demands:
            return self._terminal(f"{self._terminal(_WITHOUT_TAGS)} {_CLOSING}")
        kinds = ANY_KIND.intersection(*map(self._kinds.kinds, demands))

        options = []
        if words := [word for kind, spellings in LITERALS.items() if kind in kinds for word in spellings]:
            options.append(self._terminal(f"({' | '.join(map(lark_string, words))}) {_CLOSING}"))
        if types := [json_type for kind, json_type in _JSON_TYPES.items() if kind in kinds]:
            options.append(f"%json {self._standalone({'type': types, 'allOf': demands})} {_CLOSING}")
        if "string" in kinds:
            terms = [self._terminal(_WITHOUT_TAGS), *map(self._text, demands)]
            terms += _unmistakable(self._kinds.parameter(name))
            options.append(self._terminal(f"({' & '.join(terms)}) {_CLOSING}"))
        return f"({' | '.join(options)})" if options else ""

    def _text(self, schema: Any) -> str:
        """Return a terminal for the strings of a schema that allows some."""
        if not isinstance(schema, dict):
            return _ANY_TEXT
        if id(schema) in self._texts:
            return self._texts[id(schema)]
        terms = [f"/{regex}/" for regex in whole_string_regexes(schema)]
        if (values := listed_values(schema)) is not None:
            terms.append(f"({' | '.join(lark_string(value) for value in values if isinstance(value, str))})")
        terms += map(self._text, [self._document.target(schema), *as_list(schema.get("allOf"))])
        for keyword in "anyOf", "oneOf":
            if branches := [each for each in as_list(schema.get(keyword)) if "string" in self._kinds.kinds(each)]:
                terms.append(f"({' | '.join(map(self._text, branches))})")
        terms = [term for term in terms if term != _ANY_TEXT]
        self._texts[id(schema)] = self._terminal(" & ".join(terms)) if terms else _ANY_TEXT
        return self._texts[id(schema)]

    def _standalone(self, schema: Schema) -> str:
        """Return the text of a subschema as a document of its own, with the definitions that it leads to."""
        definitions: Schema = {}
        unread = [schema]
        while unread:
            for name in _DEFINITION.findall(json.dumps(unread.pop())):
                if name in self._definitions and name not in definitions:
                    definitions[name] = self._definitions[name]
                    unread.append(definitions[name])
        settings = {key: value for key, value in self._document.root.items() if key in _DOCUMENT_KEYS}
        return json.dumps(schema | settings | {"$defs": definitions}, ensure_ascii=False)

    def _terminal(self, definition: str) -> str:
        return self._terminals.setdefault(definition, f"TAGGED_{len(self._terminals)}")

    def _refusal(self, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"{place_name(self._function, '')}: {reason}")


def _unmistakable(value: BareValue) -> list[str]:
    """Return a term, if one is needed, for the texts whose first line is read as no other kind than a string."""
    words = [rf'/({pattern})[ \t\r]*/ ("\n" {_ANY_BYTES})?' for kind, pattern in WORDS.items() if kind in value.kinds]
    containers = [f'"{bracket}" {_ANY_BYTES}' for bracket, kind in BRACKETS.items() if kind in value.kinds]
    if not (words or containers):
        return []
    others = rf"~(/[ \t\r\n]*/ ({' | '.join(words + containers)}))"
    return [f"({' | '.join([others, *map(lark_string, sorted(value.listed_strings))])})"]


def _gather_definitions(document: Document) -> Schema:
    """Make every reference point to a definition at the top of the document, and return those."""
    referring = [(schema, document.target(schema)) for _, schema in document.walk() if "$ref" in schema]
    names: dict[int, str] = {}  # by the id of what is referred to
    for schema, target in referring:
        if target is None:
            raise InvalidRequestError(f"the `$ref` {schema['$ref']!r:.100} must be a pointer that starts with `#/`")
        schema["$ref"] = f"#/$defs/{names.setdefault(id(target), f'd{len(names)}')}"
    definitions = {names[id(target)]: _without_definitions(target) for _, target in referring}
    document.root["$defs"] = definitions
    return definitions


def _without_definitions(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in (*DEFINITIONS, *_DOCUMENT_KEYS, "$id")}
