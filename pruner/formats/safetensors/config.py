"""The `config.json` that lies beside a Hugging Face model's weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pruner.errors import warn

CONFIG = "config.json"


def read_config(folder: Path) -> dict[str, Any]:
    """Return the folder's config, which is empty if there is none."""
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes() or "{}") if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        warn(
            f"{path} is not valid JSON ({error}), so what it says of tied or quantised weights "
            "is not known"
        )
        return {}
    return config if isinstance(config, dict) else {}


def update_json(path: Path, changes: Mapping[str, Any]) -> None:
    """Set some values of a JSON file. A dotted key reaches into nested objects."""
    content = json.loads(path.read_bytes())
    for key, value in changes.items():
        *parents, last = key.split(".")
        holder = content
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    path.write_text(json.dumps(content, indent=2) + "\n")
