"""What pruning gained and what it cost, as measured by running both models."""

from dataclasses import asdict, dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict
from rich.filesize import decimal

WORST = 1e30
"""The drop of a model that gives NaN. It is a number, so that it fails any gate, in JSON too."""

Baseline = Literal["original", "dense export", "first model"]

_NOTABLE_QUANTIZATION_DROP = 0.005


@dataclass(frozen=True)
class Speedup:
    """A ratio of measured times, and the conditions for which it holds. See `Comparison`."""

    times_faster: float
    batch_size: int
    sequence_length: int | None
    threads: int | None


class Comparison(BaseModel):
    """A pruned model beside its dense one. Print it for a summary of one line."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    samples: int
    """How many samples were scored. No weight was fitted to them."""
    metric: str
    """The name of a built-in metric, or of the caller's function."""
    dense: float
    pruned: float
    drop: float
    """The worsening as a share of the dense figure, below 0 for a gain. For `error`, the error."""
    chosen_on_these: bool = False
    """A search chose among candidates by these samples, so the drop may be a little too low."""

    baseline: Baseline = "original"
    """What `times_faster` and `times_smaller` are measured against.

    For an exported file it is the dense model exported in the same way or, in `pruner.compare`,
    the first model as it was given. `drop` is always against the original model.
    """
    times_smaller: float | None = None
    """The ratio of parameter counts, or of file sizes for an exported file."""
    times_faster: float | None = None
    """The ratio of the times measured on these samples, or None if nothing can have got faster."""
    batch_size: int | None = None
    """The number of samples in the median batch that was timed."""
    sequence_length: int | None = None
    """For text, the padded length of that batch in tokens."""
    threads: int | None = None
    """The CPU threads on which the pruned model was timed, or None on a GPU."""
    file_size: int | None = None
    """The size of the pruned model's file in bytes, where that was measured."""
    export_times_faster: float | None = None
    """The speed of the dense export against the original model: what exporting alone gains."""
    quantization_drop: float | None = None
    """The drop of the dense export, if it is quantised: what int8 alone costs."""

    def with_gain(
        self,
        speedup: Speedup | None = None,
        times_smaller: float | None = None,
        *,
        baseline: Baseline = "original",
        file_size: int | None = None,
        export_times_faster: float | None = None,
        quantization_drop: float | None = None,
    ) -> Self:
        """Return a copy that also holds these measurements of speed and size."""
        return self.model_copy(
            update={
                **(asdict(speedup) if speedup else {}),
                "times_smaller": times_smaller,
                "baseline": baseline,
                "file_size": file_size,
                "export_times_faster": export_times_faster,
                "quantization_drop": quantization_drop,
            }
        )

    def __str__(self) -> str:
        clauses = [self._gain(), self._export_gain(), f"{self._cost()} on {self._basis()}"]
        if (self.quantization_drop or 0) >= _NOTABLE_QUANTIZATION_DROP:
            clauses.append(f"int8 alone gives a relative drop of {self.quantization_drop:,.1%}")
        return "; ".join(filter(None, clauses))

    def _gain(self) -> str:
        against = {
            "original": "",
            "dense export": "the dense export",
            "first model": "the first model as given",
        }[self.baseline]
        if self.times_faster is None:
            return self._size(f" than {against}" if against else "")
        speed = _times_as_fast(self.times_faster) + (f" as {against}" if against else "")
        return " with ".join(filter(None, [speed, self._size()])) + self._conditions()

    def _size(self, than: str = "") -> str:
        file = "" if self.file_size is None else f"a file of {decimal(self.file_size)}"
        if self.times_smaller is None:
            return file
        share = 1 - 1 / self.times_smaller
        amount = f"{abs(share):.{0 if 0.01 <= abs(share) <= 0.99 else 2}%}"
        if self.baseline == "original":
            parameters = f"{amount} {'fewer' if share >= 0 else 'more'} parameters"
            return " in ".join(filter(None, [parameters, file]))
        return f"{file or 'a file'} that is {amount} {'smaller' if share >= 0 else 'larger'}{than}"

    def _conditions(self) -> str:
        if self.batch_size is None:
            return ""
        tokens = f" × {self.sequence_length:,} tokens" if self.sequence_length else ""
        device = "a GPU" if self.threads is None else _counted(self.threads, "thread")
        return f" (batches of {self.batch_size:,}{tokens}, on {device})"

    def _export_gain(self) -> str:
        if self.export_times_faster is None:
            return ""
        return f"exporting alone is {_times_as_fast(self.export_times_faster)} as the original"

    def _cost(self) -> str:
        if self.drop >= WORST:
            return f"no {self.metric} to give: the pruned model's results hold NaN or infinity"
        if self.metric == "error":
            return f"relative output error {self.pruned:.3g}"
        if self.metric == "agreement":
            return f"agreement with the dense model's top class {self.pruned:.1%}"
        if self.metric == "cosine":
            return f"mean cosine to the dense model's outputs {self.pruned:.3f}"
        style = ".1%" if self.metric == "accuracy" else ".4g"
        return f"{self.metric} {self.dense:{style}} → {self.pruned:{style}} ({self._change()})"

    def _change(self) -> str:
        if self.drop <= 0:
            return "no drop"
        amount = f"{self.drop:,.1%}" if self.drop >= 0.001 else "less than 0.1%"
        return f"{amount} worse" if self.metric == "perplexity" else f"a drop of {amount}"

    def _basis(self) -> str:
        if self.chosen_on_these:
            return f"the {_counted(self.samples, 'sample')} that guided the search"
        return _counted(self.samples, "held-out sample")


def _times_as_fast(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 1.95 else 2}f} times as fast"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
