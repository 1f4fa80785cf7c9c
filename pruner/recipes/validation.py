"""Strict pydantic models whose errors say what to change."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from pruner.errors import PrunerError

_MOST_ERRORS_SHOWN = 5


class StrictModel(BaseModel):
    """Immutable settings, in which an unknown key or a forgotten value is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for key, value in data.items():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {shorten(key)}; {suggest(key, cls.model_fields)}")
            if value is None and cls.model_fields[key].default not in (None, ()):
                raise ValueError(f"{key} has no value")
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def checked(cls, data: object, context: str) -> Self:
        """Validate `data`, or raise a `PrunerError` with a line for each fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise PrunerError("\n".join(f"{context}: {line}" for line in explain(error))) from None


def explain(error: ValidationError) -> list[str]:
    """Describe each fault as `rules[0].sparsity: what is wrong`."""
    lines = []
    for fault in error.errors()[:_MOST_ERRORS_SHOWN]:
        key = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "model_type":
            message = "expected `key: value` lines"
        if fault["type"] not in ("value_error", "missing"):
            message += f", got {shorten(fault['input'])}"
        lines.append(f"{key.lstrip('.')}: {message}" if key else message)
    return lines


def suggest(given: object, names: Iterable[str]) -> str:
    valid = list(names)
    nearest = difflib.get_close_matches(str(given)[:200].lower(), valid, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(valid)}"


def shorten(value: object) -> str:
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring = 2, 80
    return brief.repr(value)


def choose(value: object, names: Collection[str]) -> str:
    """Accept one of `names` in any letter case."""
    name = value.strip().lower() if isinstance(value, str) else shorten(value)
    if name not in names:
        raise ValueError(f"unknown value {shorten(value)}; {suggest(name, names)}")
    return name


def one_of(*names: str) -> BeforeValidator:
    return BeforeValidator(lambda value: choose(value, names))
