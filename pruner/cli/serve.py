"""`pruner serve`."""

import inspect
import os
from typing import Any

import typer
from pydantic import ByteSize

from pruner.api.settings import Settings
from pruner.errors import require_extra

_SERVE_EXTRA = (
    "fastapi",
    "fastapi_offline",
    "mimeparse",
    "orjson",
    "prometheus_client",
    "python_multipart",
    "uvicorn",
)


def serve(**options: Any) -> None:
    """Serve masks, patches and jobs over HTTP. Set PRUNER_API_TOKEN to require a token."""
    token = os.environ.get("PRUNER_API_TOKEN")
    settings = Settings.checked({**options, "api_token": token}, context="serve")
    require_extra("serve", _SERVE_EXTRA, "serve")
    from pruner.api.app import create_app, run

    run(create_app(settings), settings)


def _port(text: str) -> int:
    """Parse a port. Kubernetes puts a Service's address in PRUNER_PORT, which is ignored."""
    if text == os.environ.get("PRUNER_PORT") and text.startswith(("tcp://", "udp://", "sctp://")):
        return Settings().port
    return int(text)


def _as_parameter(name: str) -> inspect.Parameter:
    """Return the Typer option for the field `name` of the settings."""
    field = Settings.model_fields[name]
    kind, default = field.annotation, field.default
    reading: dict[str, Any] = {}
    if isinstance(default, ByteSize):
        kind, default, reading = str, default.human_readable(), {"metavar": "SIZE"}
    elif name == "port":
        reading = {"metavar": "PORT", "parser": _port}
    elif name in ("jobs_dir", "ray"):
        reading = {"metavar": "ADDRESS" if name == "ray" else "FOLDER"}
    option = typer.Option(
        default, envvar=f"PRUNER_{name.upper()}", help=field.description, **reading
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


# Typer reads a command's flags from its signature. The token has none, as `ps` would show it.
serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [_as_parameter(name) for name in Settings.model_fields if name != "api_token"]
)
