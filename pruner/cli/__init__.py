"""The `pruner` command. Each subcommand imports TensorFlow only once it needs it."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from pruner.cli import compare, export, pack, prune, serve
from pruner.cli.console import print_message
from pruner.cli.signals import cleanup_on_signals
from pruner.errors import PrunerError, PruningWarning, out_of_memory_as_error
from pruner.workflows.process import set_tensorflow_defaults

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(prune.prune)
app.command()(prune.inspect)
app.command()(compare.compare)
app.command()(pack.pack)
app.command()(pack.unpack)
app.command()(export.export)
app.command()(serve.serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("tile-pruner"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Block-sparse pruning for TensorFlow and Keras 3."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, turning its errors and warnings into plain lines on standard error."""
    set_tensorflow_defaults()
    atexit.register(gc.freeze)  # Saves most of a second of garbage collection at exit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, a pipe has the encoding of the locale, which lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    with cleanup_on_signals(), warnings.catch_warnings():
        warnings.simplefilter("always", PruningWarning)
        warnings.showwarning = lambda message, *_, **__: print_message("warning", str(message))
        try:
            with out_of_memory_as_error():
                app(arguments, prog_name="pruner")
        except PrunerError as error:
            print_message("error", str(error))
            raise SystemExit(1) from None
