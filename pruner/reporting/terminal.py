"""A report as a table for the terminal."""

import io
import json
from collections import Counter

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from pruner.reporting.data import GroupReport, LayerReport, ReportData, TensorReport

UNWRAPPED = 10_000
"""A console width for files and pipes, where a wrapped name could not be searched for."""


def printable(text: str) -> Text:
    """Return text whose markup and escape codes are shown and not obeyed, as a file's must be."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def plain_text(renderable: RenderableType) -> str:
    output = io.StringIO()
    Console(file=output, width=UNWRAPPED, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def render(report: ReportData, every_tensor: bool = False, wrote: str | None = None) -> Group:
    """Return the table and the totals. The last line says what pruning gained and cost."""
    body = _structure(report) if report.is_structured else _tensors(report, every_tensor)
    lines = [Text(totals(report), "bold"), *map(printable, [wrote] if wrote else [])]
    if report.candidates and (report.rules or report.dropped_layers):
        body += [Text("To repeat this without the search, replace the lines with auto by:", "dim")]
        body += map(printable, rules_as_yaml(report).splitlines())
    lines += map(printable, report.remarks)
    if report.comparison:
        lines.append(Text(printable(str(report.comparison)).plain, "bold"))
    return Group(*body, *lines)


def totals(report: ReportData) -> str:
    verb = "would be" if report.dry_run else "are"
    if any(group.kept is None for group in report.groups):
        return f"A search would choose the open widths among {report.weights:,} weights"
    if any(layer.dropped is None for layer in report.layers):
        return (
            f"The layers to drop would be chosen by measurement, among {report.weights:,} weights"
        )
    if report.removed is None:
        return f"{report.selected:,} of {report.weights:,} weights are selected"
    if report.is_structured:
        return (
            f"{report.removed:,} of {report.weights:,} weights {verb} cut out: "
            f"{report.model_sparsity:.1%}, leaving {report.weights - report.removed:,}"
        )
    return (
        f"{report.removed:,} of {report.selected:,} selected weights {verb} "
        f"{'removed' if has_blocks(report) else 'zero'}: {report.sparsity:.1%}, "
        f"or {report.model_sparsity:.1%} of all {report.weights:,}"
    )


def has_blocks(report: ReportData) -> bool:
    """Return whether the report counts the weights in removed blocks, and not all zeros."""
    return any(tensor.block for tensor in report.tensors)


def rules_as_yaml(report: ReportData) -> str:
    """Return the lines of a recipe that give a search's result without the search."""
    lines = [f"drop_layers: {json.dumps(report.dropped_layers)}"] * bool(report.dropped_layers)
    if report.rules:
        lines += ["rules:", *(f"  - {json.dumps(rule)}" for rule in report.rules)]
    return "\n".join(lines)


def group_cells(group: GroupReport) -> dict[str, str]:
    return {
        "Group": group.name,
        "Width": f"{group.width:,}",
        "Kept": "auto" if group.kept is None else f"{group.kept:,}",
        "Tensors": str(len(group.cuts)),
        "Note": f"whole: {group.whole}" if group.whole else "",
    }


def layer_cells(layer: LayerReport) -> dict[str, str]:
    fate = {True: "dropped", False: "kept", None: "may be dropped"}[layer.dropped]
    return {
        "Layer": layer.name,
        "Weights": f"{layer.weights:,}",
        "Note": f"cannot be dropped: {layer.obstacle}" if layer.obstacle else fate,
    }


def _structure(report: ReportData) -> list[RenderableType]:
    groups = [(group_cells(group), bool(group.whole)) for group in report.groups]
    layers = [(layer_cells(layer), bool(layer.obstacle)) for layer in report.layers]
    tables = [part for rows in (groups, layers) if rows for part in (_table(rows), "")]
    noted = [tensor for tensor in report.tensors if tensor.note]
    return [*tables, *(printable(f"{t.name}: {t.note}") for t in noted)]


def _tensors(report: ReportData, every_tensor: bool) -> list[RenderableType]:
    """Return the table of tensors. Without `every_tensor`, it lists only the notable ones."""
    shown = [tensor for tensor in report.tensors if every_tensor or is_notable(tensor)]
    notes = []
    if any(tensor.assumed for tensor in shown):
        notes.append("? assumed; a rule's `role` or `layout` corrects it")
    if not every_tensor and (rest := Counter(t.role for t in report.tensors if not is_notable(t))):
        counts = ", ".join(f"{count} {role}" for role, count in rest.most_common())
        notes.append(f"Also left alone: {counts}")
    table = _table([(cells(tensor), bool(tensor.skipped)) for tensor in shown])
    return [table, "", *(Text(note, "dim") for note in notes)]


def _table(rows: list[tuple[dict[str, str], bool]]) -> Table:
    """Build a table from each row's cells and whether to dim it. Empty columns are left out."""
    headings = [key for key in (rows[0][0] if rows else ()) if any(row[key] for row, _ in rows)]
    table = Table(*map(_column, headings), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row, is_dim in rows:
        table.add_row(*(printable(row[key]) for key in headings), style="dim" if is_dim else None)
    return table


def is_notable(tensor: TensorReport) -> bool:
    """Return False for a vector or optimizer state that was left alone."""
    return not tensor.skipped or (len(tensor.shape) > 1 and tensor.role != "optimizer")


def _column(heading: str) -> Column:
    justify_right = heading in ("Zeros", "Removed", "Error", "Width", "Kept", "Tensors", "Weights")
    return Column(heading, overflow="fold", justify="right" if justify_right else "left")


def shape_text(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def cells(tensor: TensorReport) -> dict[str, str]:
    """Return a tensor's row as text, by the heading of each column."""
    follows = f"follows {tensor.follows}" if tensor.follows else None
    share = "" if tensor.sparsity is None else f"{tensor.sparsity:.1%}"
    is_pruned = tensor.block or tensor.new_shape
    shapes = map(shape_text, filter(None, [tensor.shape, tensor.new_shape]))
    return {
        "Tensor": tensor.name,
        "Shape": " → ".join(shapes) or "scalar",
        "Type": tensor.dtype,
        "Role": " ".join(filter(None, [tensor.role, tensor.layout])) + "?" * tensor.assumed,
        "Block": shape_text(tensor.block or ()),
        "Zeros": "" if is_pruned else share,
        "Removed": share if is_pruned else "",
        "Error": "" if tensor.error is None else f"{tensor.error:.1%}",
        "Note": tensor.skipped or follows or tensor.note or "",
    }
