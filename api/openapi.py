"""Describes the routes for OpenAPI. They parse their own bodies, so FastAPI cannot infer it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from pruner.api.json_format import JSON
from pruner.api.middleware import HEALTH_PATH
from pruner.api.npy_format import NPY
from pruner.api.prune_route import FILE, FORM, TOTALS, PruneQuery
from pruner.api.replies import header_name
from pruner.api.tensor_route import TensorRoute
from pruner.reporting.report import Report

Schema = dict[str, Any]

_BINARY = {"type": "string", "format": "binary"}
_TENSOR = {"type": ["array", "number", "boolean"], "items": {}}
_ERRORS = {
    401: "The server needs a token, and it is missing or wrong.",
    408: "The body took too long to arrive.",
    413: "The body or the result is past a limit.",
    415: "The body's type or encoding is not supported.",
    422: "The body or an option cannot be used as given.",
    503: "The server is busy. Retry-After says when to try again.",
}


class Refusal(BaseModel):
    detail: str


def describe_tensor_route(route: TensorRoute) -> dict[str, Any]:
    """Return the arguments for `add_api_route`."""
    operation = route.operation
    request = route.json_request.model_json_schema()
    request["properties"][operation.input_name] |= _TENSOR
    reply = {
        operation.output_name: _TENSOR,
        "shape": {"type": "array", "items": {"type": "integer"}},
    }
    for name, meaning in operation.scalars.items():
        reply[name] = {"type": ["number", "null"], "description": meaning}
    success = {
        "description": f"JSON or, with `Accept: {NPY}`, .npy bytes with any figures in headers.",
        "content": {JSON: {"schema": _object(reply)}, NPY: {"schema": _BINARY}},
        "headers": _headers(operation.scalars),
    }
    body = {JSON: {"schema": request, "example": operation.example}, NPY: {"schema": _BINARY}}
    return {
        "operation_id": operation.path.strip("/").replace("-", "_"),
        "summary": operation.__doc__,
        "description": "Send JSON, or .npy bytes with the options in the query string.",
        **_route_arguments(operation, body, success),
    }


def describe_prune_route() -> dict[str, Any]:
    """Return the arguments for `add_api_route`."""
    recipe = "YAML or JSON, as text or a file, without input, output and calibration."
    parts = {
        "file": {**_BINARY, "description": "Its name ends in .safetensors or .npz."},
        "recipe": {"type": "string", "description": recipe, "examples": ["sparsity: 0.5"]},
    }
    success = {
        "description": "The pruned file or, from a dry run, the report.",
        "model": Report,
        "content": {FILE: {"schema": _BINARY}},
        "headers": _headers({**TOTALS, "warnings": "How many warnings the report has."}),
    }
    return {
        "operation_id": "prune",
        "summary": "Prune a safetensors or .npz file by a recipe.",
        **_route_arguments(PruneQuery, {FORM: {"schema": _object(parts)}}, success),
    }


def declare_token(document: Schema) -> None:
    """Mark every route but the health check as needing the bearer token."""
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    document["paths"][HEALTH_PATH]["get"]["security"] = []


def _route_arguments(query: type[BaseModel], body: Schema, success: Schema) -> dict[str, Any]:
    parameters = []
    for name, schema in query.model_json_schema()["properties"].items():
        # Interactive clients send defaults, which would collide with the same keys in JSON.
        schema.pop("default", None)
        meaning = schema.pop("description")
        parameters.append({"name": name, "in": "query", "description": meaning, "schema": schema})
    errors = {code: {"model": Refusal, "description": why} for code, why in _ERRORS.items()}
    return {
        "responses": {200: success, **errors},
        "openapi_extra": {
            "parameters": parameters,
            "requestBody": {"required": True, "content": body},
        },
    }


def _object(properties: Mapping[str, Any]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _headers(scalars: Mapping[str, str]) -> Schema:
    return {
        header_name(name): {"description": meaning, "schema": {"type": "number"}}
        for name, meaning in scalars.items()
    }
