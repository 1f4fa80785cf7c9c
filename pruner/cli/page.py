"""The `--report` flag of `prune` and `inspect`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from pruner.errors import PrunerError
from pruner.formats.output import staged_output
from pruner.recipes.paths import user_path
from pruner.reporting.report import Report

Page = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.html", help="Also write the report as a web page."),
]


@contextmanager
def staged_page(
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


def write_page(report: Report, path: Path | None) -> None:
    if path is not None:
        from pruner.reporting.html import as_html

        path.write_text(as_html(report), "utf-8")
