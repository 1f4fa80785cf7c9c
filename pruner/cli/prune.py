"""`pruner prune` and `pruner inspect`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from pruner.cli.console import show
from pruner.cli.pack import Force
from pruner.errors import PrunerError, RecipeError
from pruner.formats.output import FORMAT_SUFFIXES, staged_output
from pruner.recipes.paths import user_path
from pruner.recipes.recipe import Recipe
from pruner.reporting.html import as_html
from pruner.reporting.progress import Progress, progress_bar
from pruner.reporting.report import Report
from pruner.reporting.terminal import render
from pruner.workflows.process import infrequent_garbage_collection

AsJson = Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")]
Page = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.html", help="Also write the report as a web page."),
]


def prune(
    recipe_file: Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")],
    source: Annotated[
        str | None,
        typer.Option("--input", metavar="PATH", help="A checkpoint, or hf://org/name."),
    ] = None,
    output: Annotated[str | None, typer.Option(metavar="PATH", help="Where to write.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, and write nothing.")
    ] = False,
    force: Force = False,
    as_json: AsJson = False,
    page: Page = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Prune safetensors shards on this Ray cluster."),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Run it as a job on this `pruner serve`."),
    ] = None,
) -> None:
    """Write a copy of a checkpoint with whole blocks set to zero, or whole units cut out."""
    from pruner.workflows.checkpoint import prune_checkpoint

    if server is not None and ray is not None:
        raise PrunerError("--ray cannot go with --server: the server chooses where a job runs")
    if recipe_file.is_dir() or recipe_file.suffix.lower() in FORMAT_SUFFIXES - {".json"}:
        raise PrunerError(
            f"{recipe_file} is not a recipe. Write `sparsity: 0.8` in recipe.yaml, and run: "
            f"pruner prune recipe.yaml --input {recipe_file} --output PATH"
        )
    recipe = Recipe.from_yaml(recipe_file)
    source, output = source or recipe.input, output or recipe.output
    if source is None:
        raise PrunerError(f"{recipe_file}: no input; add `input: PATH` or pass --input")
    if output is None and not dry_run:
        raise PrunerError(f"{recipe_file}: no output; add `output: PATH` or pass --output")
    try:
        with (
            _staged_page(page, [recipe_file, source], output, force) as staged,
            progress_bar("Pruning") as advance,
            infrequent_garbage_collection(),
        ):
            if server is None:
                report = prune_checkpoint(
                    source, output, recipe, force=force, dry_run=dry_run, progress=advance, ray=ray
                )
                _write_page(report, staged)
            else:
                from pruner.cli.remote import prune_on_server

                recipe = recipe.model_copy(update={"input": source, "output": output})
                report = prune_on_server(
                    server, recipe_file, recipe, force, dry_run, staged, Progress(advance)
                )
    except RecipeError as error:
        raise PrunerError(f"{recipe_file}: {error}") from None
    wrote = f"Wrote {output} and {page}" if page else f"Wrote {output}"
    _print(report, as_json, wrote=None if dry_run else wrote)


def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint, or hf://org/name.")],
    as_json: AsJson = False,
    page: Page = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing report.")] = False,
) -> None:
    """List a checkpoint's tensors, with the names that rules match and the share of zeros."""
    from pruner.formats import open_checkpoint
    from pruner.workflows.inspection import inspect_tensors

    rows = []
    with (
        _staged_page(page, [path], None, force) as staged,
        open_checkpoint(path) as checkpoint,
        progress_bar("Reading") as advance,
    ):
        for row in inspect_tensors(checkpoint):
            rows.append(row)
            advance(len(rows), len(checkpoint.tensors), "Reading")
        report = Report(tensors=tuple(rows))
        _write_page(report, staged)
    _print(report, as_json, every_tensor=True)


@contextmanager
def _staged_page(
    page: Path | None, inputs: Iterable[str | Path], output: str | None, force: bool
) -> Iterator[Path | None]:
    """Check the page's path before any work is done, and yield the path to write it at."""
    if page is None:
        yield None
        return
    target = user_path(page).resolve()
    if page.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise PrunerError(f"--report needs a file name that ends in .html, not {page}")
    if output:
        written = user_path(output).resolve()
        if target.is_relative_to(written) or written.is_relative_to(target):
            raise PrunerError(f"--report {page} overlaps the output {output}; put it beside that")
    local = [path for path in map(user_path, inputs) if path.exists()]
    with staged_output(page, inputs=local, force=force) as staged:
        yield staged


def _write_page(report: Report, path: Path | None) -> None:
    if path is not None:
        path.write_text(as_html(report), "utf-8")


def _print(
    report: Report, as_json: bool, every_tensor: bool = False, wrote: str | None = None
) -> None:
    if as_json:
        typer.echo(report.model_dump_json(indent=2, ensure_ascii=True))
    else:
        show(render(report, every_tensor, wrote))
