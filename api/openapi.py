"""Describes the routes for OpenAPI. They parse their own bodies, so FastAPI cannot infer it."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from pruner.api.jobs.records import JOBS_PATH, Job
from pruner.api.jobs.routes import ZIP, JobQuery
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
    404: "Jobs are off, or there is no such job.",
    408: "The body took too long to arrive.",
    409: "The job has failed, or has not finished.",
    413: "The body or the result is past a limit.",
    415: "The body's type or encoding is not supported.",
    422: "The body or an option cannot be used as given.",
    503: "The server is busy. Retry-After says when to try again.",
    507: "The server's disk is full.",
}
_POST_ERRORS = (401, 408, 413, 415, 422, 503)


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
        "responses": {200: success, **_error_replies(_POST_ERRORS)},
        "openapi_extra": _request(operation, body),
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
        "responses": {200: success, **_error_replies(_POST_ERRORS)},
        "openapi_extra": _request(PruneQuery, {FORM: {"schema": _object(parts)}}),
    }


def describe_job_routes() -> dict[str, dict[str, Any]]:
    """Return the arguments for `add_api_route`, by the name of each route's method."""

    def route(method: str, path: str, summary: str, status: int, reply: Schema) -> dict[str, Any]:
        errors = {"POST": (404, 507, *_POST_ERRORS)}.get(method, (401, 404, 409, 422))
        return {
            "methods": [method],
            "path": JOBS_PATH + path,
            "summary": summary,
            "status_code": status,
            "response_class": JSONResponse if "model" in reply else Response,
            "responses": {status: reply, **_error_replies(errors)},
        }

    recipe = "YAML or JSON, as text or a file. It names the uploads by their file names."
    example = "{input: model.keras, output: pruned.keras, sparsity: 0.5}"
    uploads = "The model and the data. NAME.zip is unpacked as the folder NAME."
    parts = {
        "recipe": {"type": "string", "description": recipe, "examples": [example]},
        "file": {"type": "array", "items": _BINARY, "description": uploads},
    }
    form = {FORM: {"schema": _object(parts) | {"required": ["recipe"]}}}
    job: Schema = {"description": "The job.", "model": Job}
    location = {"Location": {"description": "The job's path.", "schema": {"type": "string"}}}
    jobs = {"description": "The jobs, oldest first.", "model": list[Job]}
    files = {FILE: {"schema": _BINARY}, ZIP: {"schema": _BINARY}}
    output = {"description": "The file, or a zip of the folder's contents.", "content": files}
    page = {"description": "The page.", "content": {"text/html": {"schema": {"type": "string"}}}}
    return {
        "create_job": route("POST", "", "Run a recipe as a job.", 202, job | {"headers": location})
        | {"openapi_extra": _request(JobQuery, form)},
        "list_jobs": route("GET", "", "List the jobs.", 200, jobs),
        "get_job": route("GET", "/{id}", "Get a job's state, progress and report.", 200, job),
        "get_job_output": route("GET", "/{id}/output", "Download the output.", 200, output),
        "get_job_page": route("GET", "/{id}/report.html", "Get the report as a page.", 200, page),
        "delete_job": route("DELETE", "/{id}", "Stop a job, and remove it.", 204, {}),
    }


def declare_token(document: Schema) -> None:
    """Mark every route but the health check as needing the bearer token."""
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    document["paths"][HEALTH_PATH]["get"]["security"] = []


def _request(query: type[BaseModel], body: Schema) -> Schema:
    parameters = []
    for name, schema in query.model_json_schema()["properties"].items():
        # Interactive clients send defaults, which would collide with the same keys in JSON.
        schema.pop("default", None)
        meaning = schema.pop("description")
        parameters.append({"name": name, "in": "query", "description": meaning, "schema": schema})
    return {"parameters": parameters, "requestBody": {"required": True, "content": body}}


def _error_replies(statuses: Iterable[int]) -> dict[int, Schema]:
    return {status: {"model": Refusal, "description": _ERRORS[status]} for status in statuses}


def _object(properties: Mapping[str, Any]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _headers(scalars: Mapping[str, str]) -> Schema:
    return {
        header_name(name): {"description": meaning, "schema": {"type": "number"}}
        for name, meaning in scalars.items()
    }
