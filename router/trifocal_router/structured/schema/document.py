"""Finds the way through a JSON schema: its subschemas, its references, and the values that a subschema allows."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

COMBINATORS = ("allOf", "anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")
ITEMS = ("prefixItems", "items", "additionalItems")
# The keywords that hold an object of subschemas, and those that hold one subschema or a list of them.
NAMED_SUBSCHEMAS = ("properties", "patternProperties")
OTHER_SUBSCHEMAS = (*COMBINATORS, *ITEMS, "additionalProperties")
ANNOTATIONS = ("title", "description", "default", "examples", "example", "$comment", "deprecated")
_MAX_LISTED_INTEGERS = 1000
_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")


class Located(NamedTuple):
    path: str  # of the values that it describes, as in `orders[].id`; empty for the answer itself
    schema: Schema


class Document:
    """A whole schema, which may be malformed. What is malformed is passed over, and left for llguidance to refuse."""

    def __init__(self, root: Schema) -> None:
        self.root = root

    def walk(self) -> Iterator[Located]:
        """Yield each subschema once, outer ones first. The caller may change one before the walk goes into it.

        A definition has the path of its first use. Those that no pointer leads to come last.
        """
        seen: set[int] = set()
        used = deque([Located("", self.root)])
        defined: deque[Located] = deque()
        while used or defined:
            path, schema = (used or defined).popleft()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            yield Located(path, schema)
            used += (Located(*child) for child in self._children(path, schema) if isinstance(child[1], dict))
            for keyword in DEFINITIONS:
                members = as_object(schema.get(keyword)).items()
                defined += (Located(f"{keyword}.{name}", each) for name, each in members if isinstance(each, dict))

    def target(self, schema: Schema) -> Any:
        """Return what the schema's `$ref` points to, or None unless that is a pointer into this document."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        found: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = found[int(step)] if _INDEX.fullmatch(step) and int(step) < len(found) else None
            else:
                found = as_object(found).get(step.replace("~1", "/").replace("~0", "~"))
        return found

    def in_place(self, schema: Schema) -> list[Any]:
        """Return the subschemas that describe the same value as the schema itself."""
        return [self.target(schema), *(each for keyword in COMBINATORS for each in as_list(schema.get(keyword)))]

    def inlined(self, schema: Any) -> Any:
        """Return a schema without its annotations, and if it is then a mere reference, what it refers to."""
        seen = set()
        while isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            keywords = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
            if keywords.keys() == {"$ref"}:
                schema = self.target(schema)
            elif keywords.keys() == {"allOf"} and len(as_list(keywords["allOf"])) == 1:
                (schema,) = as_list(keywords["allOf"])
            else:
                return keywords
        return schema

    def listed_values(self, schema: Any) -> list[Any] | None:
        """Return the values that a schema allows, if it does no more than list them or give a short range."""
        match self.inlined(schema):
            case {"enum": list(values), **others} if others.keys() <= {"type"}:
                return values
            case {"const": value, **others} if others.keys() <= {"type", "enum"}:
                return [value]
            case {"type": "boolean", **others} if not others:
                return [True, False]
            case {"type": "null"}:
                return [None]
            case {"type": "integer", "minimum": int(low), "maximum": int(high), **others} if not others:
                return list(range(low, high + 1)) if high - low < _MAX_LISTED_INTEGERS else None
            case {"anyOf": list(branches), **others} | {"oneOf": list(branches), **others} if not others:
                values = []
                for branch in branches:
                    listed = self.listed_values(branch)
                    if listed is None:
                        return None
                    values += listed
                return values
        return None

    def _children(self, path: str, schema: Schema) -> Iterator[tuple[str, Any]]:
        prefix = f"{path}." if path else ""
        for child in self.in_place(schema):
            yield path, child
        for name, child in as_object(schema.get("properties")).items():
            yield prefix + name, child
        for child in *as_object(schema.get("patternProperties")).values(), schema.get("additionalProperties"):
            yield f"{prefix}*", child
        for keyword in ITEMS:
            for child in as_list(schema.get(keyword)):
                yield f"{path}[]", child


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def require(schema: Schema, other: Schema) -> None:
    """Make a schema demand all that another does, too."""
    schema["allOf"] = [*as_list(schema.get("allOf")), other]


def place_name(function: str, path: str) -> str:
    """Return how a message names a place in a schema. `function` is empty unless the schema is a tool's."""
    whole = f"the parameters of `{function}`" if function else "the schema"
    return f"`{path}` in {whole}" if path else whole
