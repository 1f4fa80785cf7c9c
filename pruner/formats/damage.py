"""The errors of damaged zip and JSON files, which several formats hold."""

import json
import zlib
from typing import Any
from zipfile import BadZipFile

from pruner.errors import refusing

ZIP_ERRORS = (BadZipFile, EOFError, zlib.error, NotImplementedError)


def parse_json(text: str | bytes, label: object) -> Any:
    with refusing(f"{label} is not valid JSON", ValueError, RecursionError):
        return json.loads(text)
