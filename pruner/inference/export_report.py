"""What an export gained over the dense one."""

from collections import defaultdict
from dataclasses import dataclass

from rich import box
from rich.console import Group
from rich.filesize import decimal
from rich.table import Column, Table

from pruner.inference.interpreter import Measurement
from pruner.inference.sparse_encoding import ExportedWeight
from pruner.reporting.terminal import plain_text


@dataclass(frozen=True)
class ExportReport:
    """The written model beside a dense export with the same weight type. Print it for a table."""

    sparse: Measurement
    dense: Measurement
    error: float
    """The written model's relative output error against the Keras model."""
    weights: tuple[ExportedWeight, ...]

    @property
    def times_smaller(self) -> float:
        return self.dense.size / self.sparse.size

    @property
    def times_faster(self) -> float:
        return self.dense.seconds / self.sparse.seconds

    def __rich__(self) -> Group:
        weights = _table("Weights", "Type", "Zeros", "Encoding")
        for weight in self.weights:
            weights.add_row(_shape(weight), weight.dtype, f"{weight.sparsity:.1%}", weight.encoding)
        models = _table("Export", "Size", "Latency", "Back end")
        for name, model in (("dense", self.dense), ("sparse", self.sparse)):
            latency = f"{model.seconds * 1000:.3f} ms"
            models.add_row(name, decimal(model.size), latency, model.back_end)
        return Group(
            weights,
            "",
            models,
            "",
            f"Outputs are within {self.error:.1e} of the Keras model's, relative to their size",
            f"[bold]{self.times_smaller:.1f} times smaller than the dense export, "
            f"and {self.times_faster:.1f} times as fast at batch 1 on one thread",
        )

    def __str__(self) -> str:
        return plain_text(self)

    def obstacles(self) -> list[str]:
        """A sentence for each reason that keeps pruned weights off the sparse kernels."""
        shapes = defaultdict(list)
        for weight in self.weights:
            if weight.obstacle:
                shapes[weight.obstacle].append(_shape(weight))
        return [
            f"no speed-up for {', '.join(dict.fromkeys(own))}: {obstacle}"
            for obstacle, own in shapes.items()
        ]


def _shape(weight: ExportedWeight) -> str:
    return "×".join(map(str, weight.shape))


def _table(*headings: str) -> Table:
    numeric = ("Zeros", "Size", "Latency")
    columns = (Column(text, justify="right" if text in numeric else "left") for text in headings)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
