"""Provides for `uniqueItems`, which a grammar can express only for very few values.

A small set is written out in every order. For any other, this finds where in an answer it stands, so that
`RepeatFilter` can leave out the items that repeat.
"""

import json
import math
from collections.abc import Iterable
from itertools import permutations
from typing import Any

from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.repeats import Place
from trifocal_router.structured.schema.document import (
    ITEMS,
    NAMED_SUBSCHEMAS,
    Document,
    Schema,
    as_list,
    as_object,
    place_name,
    require,
)

_MAX_WRITTEN_ITEMS = 1000  # in all of a schema's sets. Five values in every order take 600.
_MAX_STEPS = 20_000  # from one place to another
_CONTAINER_KEYWORDS = (*NAMED_SUBSCHEMAS, *ITEMS, "additionalProperties", "uniqueItems")


def write_out_small_sets(document: Document) -> None:
    """Take `uniqueItems` away where it says nothing, or where other keywords can say the same."""
    room = _MAX_WRITTEN_ITEMS
    for schema in [schema for _, schema in document.walk() if isinstance(schema.get("uniqueItems"), bool)]:
        limit = schema.get("maxItems", math.inf)
        if not isinstance(limit, int | float):
            continue
        if not schema["uniqueItems"] or limit <= 1 or "array" not in as_list(schema.get("type", "array")):
            del schema["uniqueItems"]
            continue
        listed = None if "prefixItems" in schema else document.listed_values(schema.get("items"))
        if not listed:
            continue
        values = list({json.dumps(value, sort_keys=True): value for value in listed}.values())
        length = schema["maxItems"] = int(min(limit, len(values)))
        items = math.perm(len(values), length - 1) * length
        if items <= room:
            room -= items
            del schema["uniqueItems"]
            require(schema, {"anyOf": _orders(values, length, schema.get("type"))})


def _orders(values: list[Any], length: int, types: Any) -> list[Schema]:
    """Return schemas that together allow each array of at most `length` different values."""
    orders = []
    for first in permutations(range(len(values)), length - 1):
        last = [value for index, value in enumerate(values) if index not in first]
        items = [*({"enum": [values[index]]} for index in first), {"enum": last}]
        orders.append({"items": items} | ({"type": types} if types else {}))  # every draft's form of a tuple
    return orders


def locate_sets(document: Document, function: str) -> list[Place]:
    """Take the other `uniqueItems` away, and return the places of an answer, the outermost first, or none."""
    located = list(document.walk())
    sets = [schema for _, schema in located if schema.get("uniqueItems") is True]
    if not sets or not all(_is_followed(schema, document) for _, schema in located):
        return []
    places = _PlaceFinder(document, function).find()
    for schema in sets:
        del schema["uniqueItems"]
    return places


def _is_followed(schema: Schema, document: Document) -> bool:
    """Return whether `Document` reads the schema's references as llguidance does."""
    if "$id" in schema and schema is not document.root:
        return False
    return "$ref" not in schema or document.target(schema) is not None


class _PlaceFinder:
    """Makes a place of each group of subschemas that may describe one object or array of an answer."""

    def __init__(self, document: Document, function: str) -> None:
        self._document = document
        self._function = function
        self._groups: list[tuple[str, list[Schema]]] = []  # each with its path
        self._indexes: dict[frozenset[int], int] = {}  # of the groups, by the ids of their subschemas
        self._steps = 0

    def find(self) -> list[Place]:
        self._index("", [self._document.root])
        return [self._place(path, group) for path, group in self._groups]  # which adds to the groups as it goes

    def _place(self, path: str, group: list[Schema]) -> Place:
        name = place_name(self._function, path)
        is_set = any(schema.get("uniqueItems") is True for schema in group)
        arrays = [schema for schema in group if "uniqueItems" in schema or _is_array(schema)]
        if is_set and not all(schema.get("uniqueItems") for schema in arrays):
            raise InvalidRequestError(f"{name}: `uniqueItems` cannot be enforced for only some arrays of a union")
        minimums = [schema.get("minItems", 0) for schema in arrays]

        prefix = f"{path}." if path else ""
        names = dict.fromkeys(key for schema in group for key in as_object(schema.get("properties")))
        length = max(len(_tuple_items(schema)) for schema in group)
        return Place(
            name,
            is_set,
            min_items=min((count for count in minimums if isinstance(count, int)), default=0),
            properties={key: self._index(prefix + key, _property_schemas(group, key)) for key in names},
            other_properties=self._index(f"{prefix}*", _property_schemas(group, None)),
            items=[self._index(f"{path}[]", _item_schemas(group, index)) for index in range(length + 1)],
        )

    def _index(self, path: str, schemas: Iterable[Any]) -> int | None:
        """Return the index of the place that the schemas describe, or None if no set can be in it."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise InvalidRequestError(f"{place_name(self._function, '')}: too large to enforce `uniqueItems` in")
        found: dict[int, Schema] = {}
        pending = list(schemas)
        while pending:
            schema = pending.pop()
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending += self._document.in_place(schema)
        group = [each for each in found.values() if _is_array(each) or each.keys() & _CONTAINER_KEYWORDS]
        if not group:
            return None
        key = frozenset(map(id, group))
        if key not in self._indexes:
            self._indexes[key] = len(self._groups)
            self._groups.append((path, group))
        return self._indexes[key]


def _is_array(schema: Schema) -> bool:
    return "array" in as_list(schema.get("type"))


def _property_schemas(group: list[Schema], name: str | None) -> list[Any]:
    """Return the subschemas that may describe a property, or with None one that is not listed."""
    found = []
    for schema in group:
        properties = as_object(schema.get("properties"))
        if name in properties:
            found.append(properties[name])
        else:
            found += [*as_object(schema.get("patternProperties")).values(), schema.get("additionalProperties")]
    return found


def _tuple_items(schema: Schema) -> list[Any]:
    items = schema.get("items")
    return items if isinstance(items, list) else as_list(schema.get("prefixItems"))


def _item_schemas(group: list[Schema], index: int) -> list[Any]:
    found = []
    for schema in group:
        first = _tuple_items(schema)
        rest = schema.get("additionalItems" if isinstance(schema.get("items"), list) else "items")
        found.append(first[index] if index < len(first) else rest)
    return found
