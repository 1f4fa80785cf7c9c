"""Results go to standard output; progress, warnings and errors go to standard error."""

from rich.console import Console, RenderableType
from rich.text import Text

from pruner.reporting.terminal import UNWRAPPED, printable


def show(renderable: RenderableType) -> None:
    console = Console()
    (console if console.is_terminal else Console(width=UNWRAPPED)).print(renderable)


def print_message(kind: str, message: str) -> None:
    """Print each line of `message` to standard error, after `error: ` or `warning: `."""
    label = Text(f"{kind}: ", "bold red" if kind == "error" else "yellow")
    for line in message.split("\n"):
        Console(stderr=True).print(label + printable(line), soft_wrap=True)


def print_hint(message: str) -> None:
    """Print a line for a person to standard error. A log or a pipe does not get it."""
    if (console := Console(stderr=True)).is_terminal:
        console.print(printable(message), style="dim", soft_wrap=True)
