"""Puts the request bodies into the OpenAPI document. Routes parse them off the event loop, unseen by FastAPI."""

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from trifocal_router.api.fields import Json

_REFERENCE = "#/components/schemas/{model}"
_BODIES: list[type[BaseModel]] = []  # all that any route takes


def body_spec(*bodies: type[BaseModel]) -> Json:
    """Return the `openapi_extra` of a route that takes any of these bodies, and note them for `add_body_schemas`."""
    for body in bodies:
        if body not in _BODIES:
            _BODIES.append(body)
    references = [{"$ref": _REFERENCE.format(model=body.__name__)} for body in bodies]
    schema = references[0] if len(references) == 1 else {"anyOf": references}
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": {"4XX": {"description": "Refused"}, "5XX": {"description": "Failed, or not ready"}},
    }


def add_body_schemas(app: FastAPI, has_key: bool) -> None:
    """Make the app's OpenAPI document define the bodies, and ask for the API key if there is one."""
    document_of_routes = app.openapi

    def document() -> Json:
        _, schemas = models_json_schema([(body, "validation") for body in _BODIES], ref_template=_REFERENCE)
        spec = document_of_routes()
        components = spec.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas["$defs"])
        if has_key:
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            spec["security"] = [{"key": []}]
        return spec

    app.openapi = document  # type: ignore[method-assign]
