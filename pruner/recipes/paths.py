"""Paths as users type them."""

import os
from pathlib import Path


def user_path(location: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does, which leaves it alone if it names no user."""
    return Path(os.path.expanduser(location))  # noqa: PTH111 - `Path.expanduser` raises instead.
