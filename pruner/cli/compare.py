"""`pruner compare`."""

from typing import Annotated

import typer

from pruner.cli.console import show
from pruner.errors import PrunerError
from pruner.recipes.data import DATA_SUFFIXES, METRICS, Evaluation
from pruner.reporting.terminal import printable


def compare(
    dense: Annotated[str, typer.Argument(metavar="DENSE", help="A model, or hf://org/name.")],
    pruned: Annotated[
        str,
        typer.Argument(
            metavar="PRUNED", help="The same model pruned, or an .onnx or .tflite file."
        ),
    ],
    data: Annotated[
        str,
        typer.Option(metavar="FILE", help=f"A folder of images, or {', '.join(DATA_SUFFIXES)}."),
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=NAME", help="Name a column, as in text=review. Repeatable."),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="The most samples to take, evenly spaced.")
    ] = None,
    length: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens in each sample of text.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"One of {', '.join(METRICS)}.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run two models on the same samples, and say what pruning gained and what it cost."""
    options = {"data": data, "samples": samples, "length": length, "metric": metric}
    evaluation = Evaluation.checked({**options, "columns": _columns(column or [])}, "options")
    # Only now, because a refusal need not wait for TensorFlow.
    from pruner.workflows.compare import compare

    comparison = compare(dense, pruned, evaluation, metric=evaluation.metric)
    if as_json:
        typer.echo(comparison.model_dump_json(indent=2))
    else:
        show(printable(str(comparison)))


def _columns(flags: list[str]) -> dict[str, str]:
    columns = {}
    for flag in flags:
        key, equals, name = flag.partition("=")
        if not equals or key in columns:
            raise PrunerError(f"--column {flag}: give each key once, as in --column text=review")
        columns[key] = name
    return columns
