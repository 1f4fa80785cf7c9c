"""Refuses a file that cannot be read or written, in the same way for every format."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from zipfile import BadZipFile

from pruner.errors import PrunerError

ZIP_ERRORS = (BadZipFile, EOFError, zlib.error, NotImplementedError)


@contextmanager
def refusing(problem: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn any of `errors` into a PrunerError that states the `problem`, and then the error."""
    try:
        yield
    except PrunerError:
        raise
    except errors as error:
        raise PrunerError(f"{problem}: {error}") from error


def parse_json(text: str | bytes, label: object) -> Any:
    with refusing(f"{label} is not valid JSON", ValueError, RecursionError):
        return json.loads(text)
