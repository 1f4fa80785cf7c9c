"""Builds the headers and the error replies that all routes use."""

from collections.abc import Mapping

from fastapi import Response
from fastapi.responses import JSONResponse


def header_name(scalar: str) -> str:
    return "X-Pruner-" + scalar.replace("_", "-").title()


def as_headers(scalars: Mapping[str, float | None]) -> dict[str, str]:
    """Return `X-Pruner-*` headers for the numbers that go with a file, leaving out any None."""
    return {header_name(name): str(value) for name, value in scalars.items() if value is not None}


def error_reply(status: int, cause: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"detail": cause}, status, headers)
