"""The checks on a job's recipe that need no model: its keys, and the paths that it names."""

import os
from pathlib import Path

from pruner.errors import RecipeError
from pruner.formats import HUB_SCHEME
from pruner.recipes.locations import Key, locations
from pruner.recipes.recipe import Recipe
from pruner.recipes.validation import shorten
from pruner.workflows.run_config import RunConfig

INPUT_KEY: Key = ("input",)
OUTPUT_KEY: Key = ("output",)


def paths_to_read(recipe: Recipe) -> dict[Key, str]:
    """Return the recipe's locations, without the output and without an input on the Hub."""
    return {
        key: path
        for key, path in locations(recipe)
        if key != OUTPUT_KEY and not (key == INPUT_KEY and path.startswith(HUB_SCHEME))
    }


def check_recipe(recipe: Recipe, *, allow_hub: bool, dry_run: bool) -> None:
    """Refuse a recipe that is incomplete, or that names anything outside the job's folder."""
    if recipe.input is None:
        raise RecipeError("no input; add `input: NAME`, with the name of an upload")
    if recipe.output is None and not dry_run:
        raise RecipeError("no output; add `output: NAME`, with a name for the result")
    if recipe.input.startswith(HUB_SCHEME) and not allow_hub:
        raise RecipeError("input: hf:// needs `pruner serve --allow-hub`; or upload the model")
    for key, path in {**paths_to_read(recipe), OUTPUT_KEY: recipe.output or ""}.items():
        first_part = os.path.normpath(path).partition("/")[0]
        if first_part in ("", "..") or first_part.startswith("~") or "://" in path or "\0" in path:
            raise RecipeError(
                f"{_dotted(key)}: {shorten(path)} leads out of the job's folder, which holds the "
                "uploads under their own names"
            )
    config = RunConfig.of_files(recipe, recipe.output)
    config.check()
    config.check_can_export()


def check_uploaded(recipe: Recipe, uploads: Path) -> None:
    """Refuse a recipe that reads a file that was not uploaded, or writes over one that was."""
    for key, path in paths_to_read(recipe).items():
        # A TensorFlow checkpoint is named by the prefix of its index.
        if not any(os.path.lexists(uploads / name) for name in (path, f"{path}.index")):
            names = shorten(sorted(upload.name for upload in uploads.iterdir()))
            raise RecipeError(f"{_dotted(key)}: {shorten(path)} is not among the uploads, {names}")
    output = os.path.normpath(recipe.output or "")
    if os.path.lexists(uploads / output):
        raise RecipeError(f"the output {shorten(output)} would replace an upload")


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))
