"""`pruner pack` and `pruner unpack`."""

from typing import Annotated

import typer
from rich.filesize import decimal

import pruner
from pruner.cli.console import print_message, show
from pruner.reporting.terminal import printable

Force = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]


def pack(
    source: Annotated[
        str, typer.Argument(metavar="IN", help="A safetensors or .npz checkpoint, or its folder.")
    ],
    output: Annotated[str, typer.Argument(metavar="OUT", help="The packed file to write.")],
    force: Force = False,
) -> None:
    """Store a pruned checkpoint without its zero blocks, losing nothing."""
    original, packed = pruner.pack(source, output, force=force)
    sizes = f"{decimal(packed)}, {packed / original:.1%} of the original {decimal(original)}"
    show(printable(f"Wrote {output}: {sizes}"))
    if packed >= original:
        print_message("warning", "it has too few zero blocks to shrink; `pruner prune` it first")


def unpack(
    source: Annotated[str, typer.Argument(metavar="IN", help="A packed file.")],
    output: Annotated[str, typer.Argument(metavar="OUT", help="The file or folder to write.")],
    force: Force = False,
) -> None:
    """Restore a packed checkpoint, bit for bit."""
    pruner.unpack(source, output, force=force)
    show(printable(f"Wrote {output}"))
