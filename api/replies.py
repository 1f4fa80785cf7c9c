"""What the replies of all routes share."""

from collections.abc import Mapping

from fastapi import Response
from fastapi.responses import JSONResponse


def header_name(figure: str) -> str:
    return "X-Pruner-" + figure.replace("_", "-").title()


def as_headers(figures: Mapping[str, float | None]) -> dict[str, str]:
    """The figures of a reply whose body is a file. One that has no value is left out."""
    return {header_name(name): str(value) for name, value in figures.items() if value is not None}


def refusal(status: int, cause: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"detail": cause}, status, headers)
