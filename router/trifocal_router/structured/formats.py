"""Writes what an answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trifocal_router.errors import InvalidRequestError

_WHITESPACE = r"[ \n\t]{1,24}"  # between two tokens of JSON. A weak model would otherwise never leave it.
_LONGEST = 1 << 20  # characters


@dataclass(frozen=True)
class Format:
    """A JSON schema, or a regular expression."""

    schema: Mapping[str, Any] | None = None
    regex: str | None = None

    @classmethod
    def read(cls, given: Any, name: str) -> "Format | None":
        """OpenAI's `response_format`, or TGI's, or its `grammar`."""
        match given:
            case None | {"type": "text"}:
                return None
            case {"type": "regex", "value": str(regex)} | {"type": "regex", "regex": str(regex)}:
                return cls(regex=regex)
            case {"type": "json_schema", "json_schema": {"schema": schema}} | {
                "type": "json_schema",
                "value": {"schema": schema},
            }:
                return cls(_as_schema(schema, name))
            case {"type": "json" | "json_object" | "json_schema", "value": schema} if schema is not None:
                return cls(_as_schema(schema, name))
            case {"type": "json_object"} | {"type": "json_schema", "json_schema": {}}:
                return cls({"type": "object"})
        raise InvalidRequestError(
            f"grammar is not valid: `{name}` must have the `type` json_object, json_schema with a `schema`, or regex "
            "with a `value`"
        )

    def grammar(self, max_depth: int) -> str:
        if self.regex is None:
            return checked(f"start: {json_rule(self.schema or {}, max_depth)}")
        from llguidance import regex_to_lark  # here, as most servers never need it

        # The whole answer must match in any case.
        regex = self.regex.removeprefix("^")
        is_anchored = regex.endswith("$") and (len(regex) - 1 - len(regex[:-1].rstrip("\\"))) % 2 == 0
        return checked(f"start: /{regex_to_lark(checked(regex[:-1] if is_anchored else regex), use_ascii='d')}/")


def json_rule(schema: Mapping[str, Any], max_depth: int) -> str:
    check_depth(schema, max_depth)
    options = {"whitespace_pattern": _WHITESPACE, "coerce_one_of": True}  # pydantic's unions are `oneOf`
    return "%json " + json.dumps({**schema, "x-guidance": options})


def check_depth(value: Any, limit: int) -> None:
    level = [value]
    for _ in range(limit):
        containers = (item.values() if isinstance(item, Mapping) else item for item in level)
        if not (level := [item for items in containers for item in items if isinstance(item, Mapping | list)]):
            return
    raise InvalidRequestError(f"the schema is nested more than {limit} deep (--max-json-depth)")


def checked(grammar: str) -> str:
    if len(grammar) > _LONGEST:
        raise InvalidRequestError(f"grammar is not valid: it is longer than {_LONGEST} characters")
    return grammar.encode(errors="replace").decode()


def _as_schema(given: Any, name: str) -> Mapping[str, Any]:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(f"grammar is not valid: the schema in `{name}` must be a JSON object")
    return schema
