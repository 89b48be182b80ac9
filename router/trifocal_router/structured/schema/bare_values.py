"""Tells by a schema what a bare text stands for: the string `12`, or the number.

Templates write a string as it is, an array or an object as JSON, and the others as Python or as JSON does.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from trifocal_router.structured.schema.document import Document, Schema, as_list, as_object

Kinds = frozenset[str]

LITERALS = {"null": ("None", "null"), "true": ("True", "true"), "false": ("False", "false")}  # by kind
# The texts that are taken for some kinds, without the white space around them. The first match counts.
WORDS = {
    **{kind: "|".join(words) for kind, words in LITERALS.items()},
    "integer": r"-?(0|[1-9][0-9]*)(\.0+)?",
    "fraction": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
BRACKETS = {"[": "array", "{": "object"}
ANY_KIND: Kinds = frozenset({*WORDS, *BRACKETS.values(), "string"})

_SPACE = " \t\r\n"
_KINDS_BY_TYPE = {
    **{name: {name} for name in ("null", "integer", "string", "array", "object")},
    "boolean": {"true", "false"},
    "number": {"integer", "fraction"},
}
_MAX_DEPTH = 64  # of references and unions, beyond which a schema is taken to allow anything
_MAX_IN_PLACE = 256  # subschemas that are gone through again for each parameter, on the event loop
_MAX_PYTHON_CHARACTERS = 10_000


class BareValue(NamedTuple):
    """What a schema allows in one place."""

    kinds: Kinds
    listed_strings: frozenset[str] = frozenset()  # in an `enum` or a `const`, which are strings however they look

    def must_be_string(self, start: str) -> bool:
        """Return whether a text that starts so is a string, whatever follows."""
        if self.kinds == {"string", "null"}:
            return not any(word.startswith(start.strip(_SPACE)) for word in LITERALS["null"])
        return self.kinds == {"string"}

    def as_json(self, text: str) -> str:
        """Return the value that a text spells. It is a string if it spells no other, or none that is allowed."""
        bare = text.strip(_SPACE)
        spelled_kinds = (kind for kind, pattern in WORDS.items() if re.fullmatch(pattern, bare))
        kind = next(spelled_kinds, BRACKETS.get(bare[:1], "string"))
        is_other_kind = kind != "string" and (kind in self.kinds or "string" not in self.kinds)
        if is_other_kind and text not in self.listed_strings:
            if kind in LITERALS:
                return kind
            if kind == "integer" and "fraction" not in self.kinds:
                return bare.partition(".")[0]
            if spelled := _well_formed(bare):
                return spelled
        return json.dumps(text, ensure_ascii=False)


class KindFinder:
    """Finds the kinds of value that a document's subschemas allow. What it cannot tell, it takes to be allowed."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[int, Kinds | None] = {}  # by the id of a subschema
        self._parameters: dict[str | None, BareValue] = {}
        top = self._in_place([document.root])
        self._is_too_wide = len(top) > _MAX_IN_PLACE
        self._names = {name for schema in top for name in as_object(as_object(schema).get("properties"))}

    def kinds(self, schema: Any) -> Kinds:
        found = self._combined(schema, _own_kinds, self._known)
        return ANY_KIND if found is None else found

    def parameter(self, name: str | None) -> BareValue:
        """Return what a property of the whole document may be, or with None one that it does not list."""
        name = name if name in self._names else None
        if name not in self._parameters:
            self._parameters[name] = BareValue(ANY_KIND) if self._is_too_wide else self._find_parameter(name)
        return self._parameters[name]

    def _find_parameter(self, name: str | None) -> BareValue:
        declared: list[Any] = []

        def own_kinds(schema: Schema) -> Kinds | None:
            subschema = property_schema(schema, name)
            if not isinstance(subschema, dict):
                return None
            declared.append(subschema)
            return self.kinds(subschema)

        kinds = self._combined(self._document.root, own_kinds, {}, is_root=True)
        return BareValue(kinds or ANY_KIND, self._listed_strings(declared))

    def _combined(
        self,
        schema: Any,
        own_kinds: Callable[[Schema], Kinds | None],
        known: dict[int, Kinds | None],
        is_root: bool = False,
        depth: int = 0,
    ) -> Kinds | None:
        """Return what a schema's own keywords, its reference and its combinators allow together, if they say."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return frozenset() if schema is False else None
        if id(schema) in known:
            return known[id(schema)]
        known[id(schema)] = None  # for a reference that leads back here

        def of(subschema: Any) -> Kinds | None:
            return self._combined(subschema, own_kinds, known, is_root, depth + 1)

        demands = [own_kinds(schema), of(self._document.target(schema)), *map(of, as_list(schema.get("allOf")))]
        for keyword in "anyOf", "oneOf":
            branches = [of(branch) for branch in as_list(schema.get(keyword))]
            said = [each for each in branches if each is not None]
            # Among the forms of a whole call, one that does not list a parameter is not the one that has it.
            if said and (is_root or len(said) == len(branches)):
                demands.append(frozenset().union(*said))
        said = [each for each in demands if each is not None]
        kinds = ANY_KIND.intersection(*said) if said else None
        if kinds is not None and not is_root and True in (schema.get("nullable"), schema.get("x-nullable")):
            kinds |= {"null"}
        known[id(schema)] = kinds
        return kinds

    def _listed_strings(self, schemas: list[Any]) -> frozenset[str]:
        values = (value for schema in self._in_place(schemas) for value in listed_values(as_object(schema)) or ())
        return frozenset(value for value in values if isinstance(value, str))

    def _in_place(self, schemas: list[Any]) -> list[Any]:
        """Return the schemas, and those that describe the same value: all, or one more than `_MAX_IN_PLACE`."""
        found = list(schemas)
        seen = set()
        for schema in found:  # which grows
            if isinstance(schema, dict) and id(schema) not in seen and len(found) <= _MAX_IN_PLACE:
                seen.add(id(schema))
                found += [each for each in self._document.in_place(schema) if each is not None]
        return found[: _MAX_IN_PLACE + 1]


def property_schema(schema: Schema, name: str | None) -> Any:
    """Return what a schema's own keywords demand of a property, or with None of one that they do not list."""
    properties = as_object(schema.get("properties"))
    return properties[name] if name is not None and name in properties else schema.get("additionalProperties", True)


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the values of a schema's own `const` or `enum`, if it has one."""
    if "const" in schema:
        return [schema["const"]]
    return as_list(schema["enum"]) if "enum" in schema else None


def _own_kinds(schema: Schema) -> Kinds | None:
    kinds = None
    if types := as_list(schema.get("type")):
        kinds = frozenset().union(*(_KINDS_BY_TYPE.get(str(name), ANY_KIND) for name in types))
    if (values := listed_values(schema)) is not None:
        kinds = (kinds or ANY_KIND).intersection(map(_kind_of, values))
    return kinds


def _kind_of(value: Any) -> str:
    match value:
        case None | bool():
            return json.dumps(value)
        case int() | float():
            return "integer" if value % 1 == 0 else "fraction"
        case str():
            return "string"
    return "array" if isinstance(value, list) else "object"


def _well_formed(text: str) -> str | None:
    """Return a text if it is JSON, or its JSON if it is Python's spelling of a list or a dict."""
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_int=str, parse_constant=_refuse_constant)
        return text
    if len(text) <= _MAX_PYTHON_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.dumps(ast.literal_eval(text), allow_nan=False)
    return None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
