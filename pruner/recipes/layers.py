"""Reads a recipe's `drop_layers` against the residual layers that a model has."""

import difflib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, WithJsonSchema

from pruner.errors import RecipeError
from pruner.recipes.validation import shorten
from pruner.weights.residual_layers import ResidualLayer


def _read_drop_layers(value: Any) -> Any:
    """Read a count, names or auto. Pydantic's own union would give an error for each form."""
    if isinstance(value, str):
        text = value.strip()
        value = int(text) if text.isdecimal() else "auto" if text.lower() == "auto" else [text]
    is_count = type(value) is int and value > 0
    is_names = isinstance(value, list | tuple) and {type(name) for name in value} == {str}
    if not (is_count or is_names or value == "auto"):
        raise ValueError(
            "expected a number of layers from 1 up, a list of the names that --dry-run prints, "
            f"or auto, got {shorten(value)}"
        )
    return tuple(dict.fromkeys(value)) if is_names else value


DropLayers = Annotated[
    int | Literal["auto"] | tuple[str, ...],
    BeforeValidator(_read_drop_layers),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "integer", "minimum": 1},
                {"type": "string"},
                {"type": "array", "items": {"type": "string"}, "minItems": 1},
            ]
        }
    ),
]


def layers_to_drop(wanted: DropLayers, layers: Sequence[ResidualLayer]) -> list[ResidualLayer]:
    """Return the layers that `wanted` names. For a count or `auto`, check that enough can go."""
    able = [layer for layer in layers if not layer.obstacle]
    if not able:
        cause = "the model has no transformer layer, and no block with an identity skip"
        cause = f"{layers[0].name}: {layers[0].obstacle}" if layers else cause
        raise RecipeError(f"drop_layers: no layer can be dropped ({cause})")
    if isinstance(wanted, int) and wanted > len(able):
        raise RecipeError(f"drop_layers: {wanted} is more than the {len(able)} that can be dropped")
    if not isinstance(wanted, tuple):
        return []
    by_name = {layer.name: layer for layer in layers}
    for name in wanted:
        if name not in by_name:
            [nearest] = difflib.get_close_matches(name[:200], by_name, n=1, cutoff=0)
            raise RecipeError(
                f"drop_layers: the model has no layer {shorten(name)}; the nearest is {nearest!r}"
            )
        if obstacle := by_name[name].obstacle:
            raise RecipeError(f"drop_layers: {name} cannot be dropped: {obstacle}")
    return [layer for layer in layers if layer.name in wanted]
