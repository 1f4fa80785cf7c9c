"""`pruner export`."""

from typing import Annotated

import typer

import pruner
from pruner.cli.console import show
from pruner.cli.pack import Force
from pruner.reporting.terminal import printable


def export(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A .keras file or folder, or a SavedModel.")
    ],
    output: Annotated[str, typer.Argument(metavar="OUT.tflite", help="The file to write.")],
    int8: Annotated[bool, typer.Option("--int8", help="Quantize the weights to 8 bits.")] = False,
    sparse_int8: Annotated[
        bool,
        typer.Option(
            "--sparse-int8", help="As --int8, without the zero blocks. Needs LiteRT 2.4.1 to run."
        ),
    ] = False,
    full_integer: Annotated[
        bool,
        typer.Option(
            "--full-integer",
            help="Quantize activations, inputs and outputs too, for microcontrollers and NPUs.",
        ),
    ] = False,
    samples: Annotated[
        str | None,
        typer.Option(metavar="FILE.npz", help="Real input, for the check and for --full-integer."),
    ] = None,
    force: Force = False,
) -> None:
    """Export for LiteRT without the zero blocks, and compare with a dense export."""
    report = pruner.export_litert(
        source,
        output,
        int8=int8,
        sparse_int8=sparse_int8,
        full_integer=full_integer,
        samples=samples,
        force=force,
    )
    show(report)
    show(printable(f"Wrote {output}"))
