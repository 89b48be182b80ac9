"""Puts the request bodies into the OpenAPI document. Routes parse them off the event loop, unseen by FastAPI."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"
_BODIES: dict[type[BaseModel], None] = {}


def takes(*bodies: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    _BODIES.update(dict.fromkeys(bodies))
    first, *others = references = [{"$ref": _REFERENCE.format(model=body.__name__)} for body in bodies]
    content = {"application/json": {"schema": {"anyOf": references} if others else first}}
    errors = {status: {"description": text} for status, text in (("4XX", "Refused"), ("5XX", "Failed, or not ready"))}
    return {"requestBody": {"required": True, "content": content}, "responses": errors}


def complete(app: FastAPI, has_key: bool) -> None:
    of_routes = app.openapi

    def document() -> dict[str, Any]:
        _, schemas = models_json_schema([(body, "validation") for body in _BODIES], ref_template=_REFERENCE)
        spec = of_routes()
        spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        if has_key:
            spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            spec["security"] = [{"key": []}]
        return spec

    app.openapi = document  # type: ignore[method-assign]
