"""What pruning gained and what it cost, as measured by running both models."""

from pydantic import BaseModel, ConfigDict

WORST = 1e30
"""The drop of a model that gives NaN. It is a number, so that it fails any gate, in JSON too."""


class Comparison(BaseModel):
    """A pruned model beside its dense one. Print it for one sentence."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    samples: int
    """How many were used. No weight was fitted to them."""
    metric: str
    """accuracy, perplexity, agreement, cosine, error, or the name of the caller's function."""
    dense: float
    pruned: float
    drop: float
    """The worsening as a share of the dense figure, below 0 for a gain. For `error`, the error."""
    times_smaller: float | None = None
    """The ratio of the parameter counts, or None where no shape changed."""
    times_faster: float | None = None
    """The ratio of the times that were measured on these samples, or None likewise."""
    chosen_on_these: bool = False
    """A search chose among candidates by these samples, so the drop may be a little too low."""

    def __str__(self) -> str:
        noun = "sample" if self.samples == 1 else "samples"
        basis = f"{self.samples:,} held-out {noun}"
        if self.chosen_on_these:
            basis = f"the {self.samples:,} {noun} that guided the search"
        return "; ".join(filter(None, [self._gain(), f"{self._cost()} on {basis}"]))

    def _gain(self) -> str:
        parts = []
        if self.times_faster is not None:
            digits = 1 if self.times_faster >= 1.95 else 2
            parts.append(f"{self.times_faster:.{digits}f} times as fast")
        if self.times_smaller is not None:
            share = 1 - 1 / self.times_smaller
            amount = f"{abs(share):.{0 if 0.01 <= abs(share) <= 0.99 else 2}%}"
            parts.append(f"{amount} {'fewer' if share >= 0 else 'more'} parameters")
        return " with ".join(parts)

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
