"""`POST /v1/prune`: prunes an uploaded checkpoint by magnitude, in a temporary folder."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.responses import FileResponse
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from pruner.api.body import content_type, read_body
from pruner.api.json_format import JSON
from pruner.api.replies import as_headers
from pruner.api.settings import Settings, TooLargeError
from pruner.api.uploads import save_checkpoint
from pruner.errors import PrunerError
from pruner.recipes.locations import locations
from pruner.recipes.recipe import Recipe
from pruner.recipes.validation import StrictModel, shorten
from pruner.recipes.yaml_file import MOST_BYTES, parse_yaml
from pruner.workflows.checkpoint import prune_checkpoint

FORM = "multipart/form-data"
FILE = "application/octet-stream"
MAX_GLOBS = 1000
TOTALS = {
    "weights": "All of the model's weights.",
    "selected": "The weights in the tensors that are pruned.",
    "removed": "The weights that are set to zero.",
    "sparsity": "The share of the selected weights that is removed.",
    "model_sparsity": "The share of all weights that is removed.",
}


class PruneQuery(StrictModel):
    dry_run: bool = False
    """Return the report of the plan as JSON, instead of a file."""


def _scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pruner-") as folder:
        yield Path(folder).resolve()


class PruneRoute:
    def __init__(self, settings: Settings, pool: Executor) -> None:
        self.settings = settings
        self.pool = pool

    async def answer(
        self, request: Request, folder: Annotated[Path, Depends(_scratch_folder)]
    ) -> Response:
        query = PruneQuery.checked(dict(request.query_params), context="query")
        form = await self._receive_form(request)
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self.pool, self._prune, form, folder, query.dry_run)
        except PrunerError as error:
            raise type(error)(str(error).replace(f"{folder}{os.sep}", "")) from None
        finally:
            await form.close()

    async def _receive_form(self, request: Request) -> FormData:
        content_type(request, FORM)
        chunks = read_body(request, self.settings, "max_body")
        parser = MultiPartParser(request.headers, chunks, max_files=8, max_fields=8)
        try:
            return await parser.parse()
        except MultiPartException as error:
            raise PrunerError(f"the form cannot be read: {error.message}") from None

    def _prune(self, form: FormData, folder: Path, dry_run: bool) -> Response:
        parts = sorted(name for name, _ in form.multi_items())
        if parts != ["file", "recipe"]:
            raise PrunerError(f"the form needs the parts 'file' and 'recipe', got {shorten(parts)}")
        upload = form["file"]
        if not isinstance(upload, UploadFile):
            raise PrunerError("'file' must be a file, not text; with curl, write -F file=@PATH")
        recipe = _read_recipe(form["recipe"])
        source = save_checkpoint(upload, folder, self.settings)
        output = source.with_stem("pruned")
        report = prune_checkpoint(source, output, recipe, dry_run=dry_run)

        totals = {name: getattr(report, name) for name in TOTALS}
        headers = as_headers({**totals, "warnings": len(report.warnings)})
        if dry_run:
            return Response(report.model_dump_json(), headers=headers, media_type=JSON)
        return FileResponse(output, headers=headers, media_type=FILE, filename=output.name)


def _read_recipe(part: UploadFile | str) -> Recipe:
    content = part.encode() if isinstance(part, str) else part.file.read(MOST_BYTES + 1)
    recipe = Recipe.checked(parse_yaml(content, "recipe"), context="recipe")
    if paths := [str(key[0]) for key, _ in locations(recipe)]:
        raise PrunerError(f"recipe: remove {', '.join(paths)}; the server opens no path or URL")
    needs = {key: getattr(recipe, key) for key in ("drop_layers", "quantize", "recover", "goal")}
    needs = {"shrink": recipe.cuts_units, **needs}
    if running := [key for key, given in needs.items() if given]:
        raise PrunerError(f"recipe: remove {', '.join(running)}; the server runs no model")
    if sum(len(rule.match) for rule in recipe.rules) > MAX_GLOBS:
        raise TooLargeError(f"recipe: the rules are over the limit of {MAX_GLOBS} globs")
    return recipe
