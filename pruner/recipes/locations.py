"""Finds the paths and addresses that a recipe names."""

from collections.abc import Iterator
from typing import get_type_hints

from pydantic import BaseModel

from pruner.recipes.data import Location

Key = tuple[str | int, ...]
"""Where a value stands in a recipe, such as ("calibration", "data")."""


def locations(value: object, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Yield every path and address in a recipe, at any depth: the fields of type `Location`."""
    if isinstance(value, BaseModel):
        types = get_type_hints(type(value), include_extras=True)
        for name, item in value:
            if types[name] in (Location, Location | None) and item is not None:
                yield (*key, name), item
            yield from locations(item, (*key, name))
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from locations(item, (*key, index))
