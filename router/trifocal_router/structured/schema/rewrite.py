"""Rewrites a schema in the keywords that llguidance enforces.

No subschema is moved, since a `$ref` may point to it. What cannot be rewritten stays, so that llguidance refuses it.
"""

import json

from trifocal_router.structured.schema.document import (
    ANNOTATIONS,
    COMBINATORS,
    Document,
    Schema,
    as_list,
    require,
)
from trifocal_router.structured.schema.strings import rewrite_format, rewrite_look_aheads, single_pattern

_NULL = {"type": "null"}
# Where a schema takes in no other, the keyword on the left means the same as one of those on the right.
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}


def rewrite(document: Document, closed_objects: bool) -> None:
    """Rewrite all but `uniqueItems`, in place. With `closed_objects`, one that lists properties has no others."""
    for _, schema in document.walk():
        for keyword in *ANNOTATIONS, "$dynamicAnchor", "$recursiveAnchor":
            schema.pop(keyword, None)
        _rewrite_nullable(schema)
        _rewrite_never(schema)
        _rewrite_unevaluated(schema)
        if closed_objects and ("properties" in schema or "patternProperties" in schema):
            schema.setdefault("additionalProperties", False)

    # These read other subschemas, or add ones that are in llguidance's terms already.
    schemas = [schema for _, schema in document.walk()]
    for schema in schemas:
        _rewrite_property_names(schema, document)
    for schema in schemas:
        rewrite_format(schema)
        rewrite_look_aheads(schema)


def _rewrite_nullable(schema: Schema) -> None:
    """Allow null where OpenAPI's `nullable` does, through each keyword that would forbid it."""
    flags = [schema.pop("nullable", None), schema.pop("x-nullable", None)]
    if True not in flags:
        return
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for keyword, null in ("type", "null"), ("enum", None), ("anyOf", _NULL), ("oneOf", _NULL):
        if keyword in schema and null not in as_list(schema[keyword]):
            schema[keyword] = [*as_list(schema[keyword]), null]
    if "$ref" in schema:
        either = {"anyOf": [{"$ref": schema.pop("$ref")}, _NULL]}
        if "anyOf" in schema:
            require(schema, either)
        else:
            schema |= either
    for member in as_list(schema.get("allOf")):
        if isinstance(member, dict):
            member["nullable"] = True  # which the walk comes to next


def _rewrite_never(schema: Schema) -> None:
    """Rewrite `"not": {}`, which nothing satisfies. zod writes it for `never`, and for a value that is left out."""
    if schema.get("not") in ({}, True):
        del schema["not"]
        schema["allOf"] = [*as_list(schema.get("allOf")), False]


def _rewrite_unevaluated(schema: Schema) -> None:
    if any(keyword in schema for keyword in (*COMBINATORS, "$ref")):
        return
    for keyword, plain in _UNEVALUATED.items():
        if keyword in schema and not isinstance(schema.get(plain), list):
            schema.setdefault(plain, schema.pop(keyword))


def _rewrite_property_names(schema: Schema, document: Document) -> None:
    """Rewrite `propertyNames` as an object that has those names and no others, with any values."""
    names = document.inlined(schema.get("propertyNames"))
    listed = [] if names is False else document.listed_values(names)
    pattern = single_pattern(names) if isinstance(names, dict) else None
    if listed is not None:
        # pydantic lists an `IntEnum`'s numbers, and reads them back from their spelling.
        spelled = [name if isinstance(name, str) else json.dumps(name) for name in listed]
        require(schema, {"properties": dict.fromkeys(spelled, True), "additionalProperties": False})
    elif pattern:
        require(schema, {"patternProperties": {pattern: True}, "additionalProperties": False})
    elif pattern is None and names is not True:
        return
    del schema["propertyNames"]
