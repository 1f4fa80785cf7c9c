"""`pruner export`."""

from typing import Annotated

import typer

import pruner
from pruner.cli.console import show
from pruner.cli.pack import Force
from pruner.errors import PrunerError
from pruner.inference.runtimes import ONNX, runtime_for
from pruner.reporting.terminal import printable


def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Keras model, a SavedModel, a Hugging Face folder or hf://org/name.",
        ),
    ],
    output: Annotated[
        str, typer.Argument(metavar="OUT", help="The .onnx or .tflite file to write.")
    ],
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
        typer.Option(
            metavar="FILE", help="Real input, for the check and for the ranges of activations."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Write a file for ONNX Runtime or LiteRT, and check it in that runtime."""
    runtime = runtime_for(output)
    if runtime is None:
        raise PrunerError(f"the output must end in .onnx or .tflite, not {output}")
    if runtime is ONNX:
        if sparse_int8 or full_integer:
            flag = "--sparse-int8" if sparse_int8 else "--full-integer"
            raise PrunerError(f"{flag} is only for .tflite files; for .onnx, use --int8")
        report = pruner.export_onnx(source, output, int8=int8, samples=samples, force=force)
        for line in str(report).splitlines():
            show(printable(line))
    else:
        show(
            pruner.export_litert(
                source,
                output,
                int8=int8,
                sparse_int8=sparse_int8,
                full_integer=full_integer,
                samples=samples,
                force=force,
            )
        )
    show(printable(f"Wrote {output}"))
