"""A report as a table for the terminal."""

from __future__ import annotations

import io
from collections import Counter
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from pruner.reporting.report import Report, TensorReport

UNWRAPPED = 10_000
"""A console width for files and pipes, where a wrapped name could not be searched for."""


def printable(text: str) -> Text:
    """Names come from files: show their markup and escape codes instead of obeying them."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def as_text(report: Report) -> str:
    return plain_text(render(report))


def plain_text(renderable: RenderableType) -> str:
    output = io.StringIO()
    Console(file=output, width=UNWRAPPED, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def render(report: Report, every_tensor: bool = False) -> Group:
    """A table and its totals. Vectors and optimizer state are only counted, unless asked for."""
    shown = [tensor for tensor in report.tensors if every_tensor or is_notable(tensor)]
    rows = [cells(tensor) for tensor in shown]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)] if rows else []
    table = Table(*map(_column, headings), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for tensor, row in zip(shown, rows, strict=True):
        texts = (printable(row[heading]) for heading in headings)
        table.add_row(*texts, style="dim" if tensor.skipped else None)

    notes = []
    if any(tensor.assumed for tensor in shown):
        notes.append("? assumed; a rule's `role` or `layout` corrects it")
    if not every_tensor and (rest := Counter(t.role for t in report.tensors if not is_notable(t))):
        counts = ", ".join(f"{count} {role}" for role, count in rest.most_common())
        notes.append(f"Also left alone: {counts}")
    return Group(table, "", *(Text(note, "dim") for note in notes), Text(totals(report), "bold"))


def totals(report: Report) -> str:
    if report.removed is None:
        return f"{report.selected:,} of {report.weights:,} weights are selected"
    return (
        f"{report.removed:,} of {report.selected:,} selected weights "
        f"{'would be' if report.dry_run else 'are'} zero: {report.sparsity:.1%}, "
        f"or {report.model_sparsity:.1%} of all {report.weights:,}"
    )


def is_notable(tensor: TensorReport) -> bool:
    return not tensor.skipped or (len(tensor.shape) > 1 and tensor.role != "optimizer")


def _column(heading: str) -> Column:
    justify_right = heading in ("Zeros", "Error")
    return Column(heading, overflow="fold", justify="right" if justify_right else "left")


def cells(tensor: TensorReport) -> dict[str, str]:
    follows = f"follows {tensor.follows}" if tensor.follows else None
    return {
        "Tensor": tensor.name,
        "Shape": "×".join(map(str, tensor.shape)) or "scalar",
        "Type": tensor.dtype,
        "Role": " ".join(filter(None, [tensor.role, tensor.layout])) + "?" * tensor.assumed,
        "Block": "×".join(map(str, tensor.block or ())),
        "Zeros": "" if tensor.sparsity is None else f"{tensor.sparsity:.1%}",
        "Error": "" if tensor.error is None else f"{tensor.error:.1%}",
        "Note": tensor.skipped or follows or tensor.note or "",
    }
