"""What pruning gained and what it cost, as measured by running both models."""

from dataclasses import asdict, dataclass
from typing import Literal, Self

from pydantic import BaseModel
from rich.filesize import decimal

WORST = 1e30
"""The drop of a model that gives NaN. It is a number, so that it fails any gate, in JSON too."""

RUINOUS_DROP = 0.1
"""Beyond this drop, by any metric, an output counts as ruined."""

Baseline = Literal["original", "dense export", "first model"]
BASELINE_NAMES: dict[Baseline, str] = {
    "original": "the original model",
    "dense export": "the dense export",
    "first model": "the first model as given",
}

_NOTABLE_QUANTIZATION_DROP = 0.005


@dataclass(frozen=True)
class Speedup:
    """A ratio of measured times, and the conditions for which it holds. See `Comparison`."""

    times_faster: float
    batch_size: int
    sequence_length: int | None
    threads: int | None


class FurtherDrop(BaseModel, frozen=True, allow_inf_nan=False):
    """The drop in something that the main metric does not show, such as another output."""

    subject: str
    metric: str
    drop: float
    is_other_output: bool
    """If not, it is a second metric of some output, such as accuracy on its rarer classes."""

    def __str__(self) -> str:
        if self.drop >= WORST:
            return f"NaN or infinity in {self.subject}"
        if self.metric == "error":
            return f"a relative error of {self.drop:.3g} in {self.subject}"
        return f"a relative drop of {percent(self.drop)} in {self.metric} on {self.subject}"


class Comparison(BaseModel, frozen=True, allow_inf_nan=False):
    """A pruned model beside its dense one. Print it for a summary of one line."""

    samples: int
    """How many samples were scored, which leaves out any without a label."""
    metric: str
    """The name of a built-in metric, or of the caller's function."""
    dense: float
    pruned: float
    drop: float
    """The worsening as a share of the dense figure, below 0 for a gain. For `error`, the error."""
    drop_interval: tuple[float, float] | None = None
    """The 95% interval of `drop`. None for a function of the caller's, or for a single sample."""
    further_drops: tuple[FurtherDrop, ...] = ()
    """Those of the other outputs, and of the rarer classes if nearly all labels are the same."""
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

    @property
    def worst_drop(self) -> float:
        """The drop that a goal limits: `drop`, unless something else that counts lost more."""
        further = self._worse_elsewhere()
        return further.drop if further else self.drop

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
        further = self._worse_elsewhere()
        cost = f"{self._cost()} on {self._basis()}" + (f", but {further}" if further else "")
        clauses = [self._gain(), self._export_gain(), cost]
        if self.quantization_drop and self.quantization_drop >= _NOTABLE_QUANTIZATION_DROP:
            clauses.append(f"int8 alone gives a relative drop of {percent(self.quantization_drop)}")
        return "; ".join(filter(None, clauses))

    def _worse_elsewhere(self) -> FurtherDrop | None:
        """Return the largest further drop that counts, if it is larger than `drop`.

        A limit that was set for one metric says little about another. So another output counts in
        full if it is scored on its labels or by the main metric. All else counts once it is ruined.
        """
        counted = [
            further
            for further in self.further_drops
            if further.drop > RUINOUS_DROP
            or (further.is_other_output and further.metric in ("accuracy", self.metric))
        ]
        worst = max(counted, key=lambda further: further.drop, default=None)
        return worst if worst and worst.drop > max(self.drop, 0) else None

    def _gain(self) -> str:
        against = "" if self.baseline == "original" else BASELINE_NAMES[self.baseline]
        if self.times_faster is None:
            return self._size(f" than {against}" if against else "")
        speed = _times_as_fast(self.times_faster) + (f" as {against}" if against else "")
        conditions = self.timing_text()
        gain = " with ".join(filter(None, [speed, self._size()]))
        return f"{gain} ({conditions})" if conditions else gain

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

    def timing_text(self) -> str:
        """Describe the batch and the threads for which `times_faster` holds."""
        if self.batch_size is None:
            return ""
        tokens = f" × {self.sequence_length:,} tokens" if self.sequence_length else ""
        device = "a GPU" if self.threads is None else counted(self.threads, "thread")
        return f"batches of {self.batch_size:,}{tokens}, on {device}"

    def _export_gain(self) -> str:
        if self.export_times_faster is None:
            return ""
        return f"exporting alone is {_times_as_fast(self.export_times_faster)} as the original"

    def _cost(self) -> str:
        if self.drop >= WORST:
            return f"no {self.metric} to give: the pruned model's results hold NaN or infinity"
        pruned, interval = formatted(self.metric, self.pruned), self.interval_text()
        if self.metric == "error":
            return f"relative output error {pruned}" + (f" ({interval})" if interval else "")
        change = ", ".join(filter(None, [self._change(), interval]))
        if self.metric == "agreement":
            return f"agreement with the dense model {pruned} ({change})"
        if self.metric == "cosine":
            return f"mean cosine to the dense model's outputs {pruned} ({change})"
        return f"{self.metric} {formatted(self.metric, self.dense)} → {pruned} ({change})"

    def _change(self) -> str:
        if self.drop <= 0:
            return "no drop"
        amount = percent(self.drop) if self.drop >= 0.001 else "less than 0.1%"
        if self.metric == "perplexity":
            return f"a relative rise of {amount}"
        points = 100 * (self.dense - self.pruned)
        in_points = f"down {points:.1f} points, " * (self.metric == "accuracy" and points >= 0.05)
        return f"{in_points}a relative drop of {amount}"

    def interval_text(self) -> str:
        """Describe `drop_interval`, or return "" if there is none."""
        if self.drop_interval is None:
            return ""
        low, high = map("{:.3g}".format if self.metric == "error" else percent, self.drop_interval)
        names_the_figure = self.drop <= 0 and self.metric != "error"
        return f"95% interval{' of the relative drop' * names_the_figure} {low} to {high}"

    def _basis(self) -> str:
        if self.chosen_on_these:
            return f"the {counted(self.samples, 'sample')} that the result was chosen on"
        return counted(self.samples, "held-out sample")


def formatted(metric: str, figure: float) -> str:
    """Write a figure as is usual for its metric."""
    if metric in ("accuracy", "agreement"):
        return f"{figure:.1%}"
    if metric in ("cosine", "f1", "ndcg", "spearman"):
        return f"{figure:.3f}"
    if metric == "error":
        return f"{figure:.3g}"
    return f"{figure:,.0f}" if 1000 <= figure < 1e9 else f"{figure:.4g}"


def percent(share: float) -> str:
    return f"{share:z,.1%}"


def _times_as_fast(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 1.95 else 2}f} times as fast"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
