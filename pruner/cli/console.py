"""Results go to standard output; progress, warnings and errors go to standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.text import Text

from pruner.reporting.terminal import UNWRAPPED, printable


def show(renderable: RenderableType) -> None:
    console = Console()
    (console if console.is_terminal else Console(width=UNWRAPPED)).print(renderable)


def complain(kind: str, message: str) -> None:
    label = Text(f"{kind}: ", "bold red" if kind == "error" else "yellow")
    for line in message.split("\n"):
        Console(stderr=True).print(label + printable(line), soft_wrap=True)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `advance(done, total)`. The bar shows only on a terminal, and leaves nothing."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
