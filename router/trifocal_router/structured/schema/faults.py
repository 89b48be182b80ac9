"""Finds the property and keyword for which llguidance refuses a schema. Its own error names neither."""

import json
import re
from functools import cache
from typing import Any

from llguidance import LLMatcher

from trifocal_proto.grammars import one_line
from trifocal_router.structured.schema.document import (
    DEFINITIONS,
    NAMED_SUBSCHEMAS,
    OTHER_SUBSCHEMAS,
    Document,
    Schema,
    place_name,
)

_PREAMBLE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?| while processing \S+")
_UNSATISFIABLE = "Unsatisfiable schema"
_UNIMPLEMENTED = "Unimplemented keys"
_MAX_TRIED_KEYWORDS = 40


def explain(document: Document, function: str) -> str:
    """Return what is wrong with a schema and where, or an empty string if it compiles."""
    reason = _reason(json.dumps(document.root))
    if not reason:
        return ""
    settings = {key: value for key, value in document.root.items() if key in ("$schema", "x-guidance")}
    reason_of_text = cache(_reason)

    def reason_of(part: Schema) -> str:
        return reason_of_text(json.dumps(part | settings))

    if _reason(json.dumps({"x-guidance": settings.get("x-guidance", {})})):
        return f"`whitespace_pattern`: {reason}"
    for path, schema in document.walk():
        name = place_name(function, path)
        reference = schema.get("$ref")
        if isinstance(reference, str) and document.target(schema) is None and reference.lstrip("#./") in reason:
            return f"{name}: `$ref`: {reason}"
        part = _without_subschemas(schema)
        own_reason = reason_of(part)
        if own_reason != reason and not (_UNSATISFIABLE in own_reason and _UNSATISFIABLE in reason):
            continue
        if own_reason.startswith(_UNIMPLEMENTED):
            unknown = [key for key in part if f'"{key}"' in own_reason]
            return f"{name}: {_quoted(unknown)} cannot be enforced"
        keywords = [key for key in list(part)[:_MAX_TRIED_KEYWORDS] if not reason_of(_without(part, key))]
        if len(keywords) > 1 and "type" in keywords:
            keywords.remove("type")
        return f"{name}: {_quoted(keywords)}: {own_reason}" if keywords else f"{name}: {own_reason}"
    return f"{place_name(function, '')}: {reason}"


def _reason(schema_text: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: %json {schema_text}")
    return _PREAMBLE.sub("", one_line(messages[0])) if is_error else ""


def _without_subschemas(schema: Schema) -> Schema:
    """Return a schema's own keywords, with `true` in the place of each subschema."""
    part: Schema = {}
    for keyword, value in schema.items():
        if keyword in NAMED_SUBSCHEMAS and isinstance(value, dict):
            part[keyword] = {name: _blank(each) for name, each in value.items()}
        elif keyword in OTHER_SUBSCHEMAS:
            part[keyword] = [_blank(each) for each in value] if isinstance(value, list) else _blank(value)
        elif keyword not in (*DEFINITIONS, "$ref"):
            part[keyword] = value
    return part


def _blank(schema: Any) -> Any:
    return True if isinstance(schema, dict) else schema


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}


def _quoted(keywords: list[str]) -> str:
    return " and ".join(f"`{keyword}`" for keyword in keywords)
