"""Keeps TensorFlow's notice about oneDNN off standard error.

Its native libraries print the notice as they load, before they read any log level. The one setting
that stops it, `TF_ENABLE_ONEDNN_OPTS=0`, also changes the kernels, and so every measured time.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType

_BANNER = (b"All log messages before absl::InitializeLog()", b"oneDNN custom operations are on")
_STDERR = 2


def hide_onednn_banner() -> None:
    """Filter what TensorFlow's libraries print as they load, whenever it is imported later."""
    if sys.stderr is not None and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Finds TensorFlow's modules as usual, and gives the native ones a `_FilteringLoader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("tensorflow.") else None
        if spec and isinstance(spec.loader, ExtensionFileLoader):
            spec.loader = _FilteringLoader(name, spec.loader.path)
        return spec


class _FilteringLoader(ExtensionFileLoader):
    """Collects standard error while a library loads, then passes on all lines but the notice."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with tempfile.TemporaryFile() as collected, os.fdopen(os.dup(_STDERR), "wb") as stderr:
            try:
                os.dup2(collected.fileno(), _STDERR)
                return super().create_module(spec)
            finally:
                os.dup2(stderr.fileno(), _STDERR)
                collected.seek(0)
                stderr.writelines(x for x in collected if not any(part in x for part in _BANNER))


_FINDER = _Finder()
