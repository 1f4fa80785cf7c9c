"""`pruner export`."""

from typing import Annotated

import typer

import pruner
from pruner.cli.console import show
from pruner.cli.pack import Force
from pruner.reporting.terminal import printable


def export(
    source: Annotated[str, typer.Argument(metavar="IN.keras", help="A pruned Keras model.")],
    output: Annotated[str, typer.Argument(metavar="OUT.tflite", help="The file to write.")],
    int8: Annotated[bool, typer.Option("--int8", help="Quantize the weights to 8 bits.")] = False,
    sparse_int8: Annotated[
        bool,
        typer.Option(
            "--sparse-int8", help="As --int8, without the zero blocks. Needs LiteRT 2.4.1 to run."
        ),
    ] = False,
    force: Force = False,
) -> None:
    """Export for LiteRT without the zero blocks, and compare with a dense export."""
    show(pruner.export_litert(source, output, int8=int8, sparse_int8=sparse_int8, force=force))
    show(printable(f"Wrote {output}"))
