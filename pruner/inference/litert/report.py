"""The result of `export_litert`: the written file's size and speed, beside a dense export's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rich import box
from rich.console import Group
from rich.filesize import decimal
from rich.table import Column, Table

from pruner.errors import first_few
from pruner.inference.litert.interpreter import Measurement
from pruner.inference.litert.sparse_encoding import ExportedWeight
from pruner.reporting.terminal import plain_text, printable, shape_text


@dataclass(frozen=True)
class ExportReport:
    """The written model beside a dense export with the same weight type. Print it for a table."""

    sparse: Measurement
    dense: Measurement
    error: float
    """The written model's relative output error against the original, in its worst runtime."""
    weights: tuple[ExportedWeight, ...]
    batch_size: int = 1
    """The batch at which both were timed."""

    @property
    def times_smaller(self) -> float:
        return self.dense.size / self.sparse.size

    @property
    def times_faster(self) -> float:
        return self.dense.seconds / self.sparse.seconds

    def __rich__(self) -> Group:
        weights = _table("Weights", "Shape", "Type", "Zeros", "Encoding")
        for weight in self.weights:
            zeros = f"{weight.sparsity:.1%}"
            name = printable(weight.name or "")
            weights.add_row(name, shape_text(weight.shape), weight.dtype, zeros, weight.encoding)
        exports = {"dense": self.dense}
        gain = "The file stores every weight, so there is no sparse one to compare"
        if any(weight.encoding != "dense" for weight in self.weights):
            exports["sparse"] = self.sparse
            gain = (
                f"{self.times_smaller:.1f} times smaller than the dense export, "
                f"and {self.times_faster:.1f} times as fast at batch {self.batch_size} "
                "on one thread"
            )
        models = _table("Export", "Size", "Latency", "Back end")
        for label, model in exports.items():
            latency = f"{model.seconds * 1000:.3f} ms"
            models.add_row(label, decimal(model.size), latency, model.back_end)
        error = f"Outputs are within {self.error:.1e} of the model's, relative to their size"
        return Group(weights, "", models, "", error, f"[bold]{gain}")

    def __str__(self) -> str:
        return plain_text(self)


def obstacle_warnings(weights: Iterable[ExportedWeight]) -> list[str]:
    """Return a sentence for each reason why pruned weights do not run on sparse kernels."""
    names = defaultdict(list)
    for weight in weights:
        if weight.obstacle:
            names[weight.obstacle].append(weight.name or shape_text(weight.shape))
    return [f"no speed-up for {first_few(group, 4)}: {why}" for why, group in names.items()]


def _table(*headings: str) -> Table:
    numeric = ("Zeros", "Size", "Latency")
    columns = (Column(text, justify="right" if text in numeric else "left") for text in headings)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
