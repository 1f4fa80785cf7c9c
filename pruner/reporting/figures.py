"""The figures of a comparison that head the report's page."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.filesize import decimal

from pruner.reporting.comparison import BASELINE_NAMES, WORST, Comparison, formatted, percent


class Figure(NamedTuple):
    title: str
    value: str
    detail: str
    """What the value is measured against, or under which conditions."""


def comparison_figures(comparison: Comparison) -> list[Figure]:
    return [*_gains(comparison), *_costs(comparison)]


def _gains(comparison: Comparison) -> Iterator[Figure]:
    baseline = BASELINE_NAMES[comparison.baseline]
    if comparison.times_faster is not None:
        detail = "; ".join(filter(None, [f"against {baseline}", comparison.timing_text()]))
        yield Figure("Speed", f"{comparison.times_faster:.2f}×", detail)
    if comparison.export_times_faster is not None:
        detail = "the dense export against the original model"
        yield Figure("Speed from exporting alone", f"{comparison.export_times_faster:.2f}×", detail)
    if comparison.file_size is not None:
        ratio = None if comparison.baseline == "original" else comparison.times_smaller
        detail = f"{1 / ratio:.0%} of {baseline}" if ratio else ""
        yield Figure("File size", decimal(comparison.file_size), detail)


def _costs(comparison: Comparison) -> Iterator[Figure]:
    metric = comparison.metric
    if comparison.drop >= WORST:
        return
    if metric == "error":
        value = formatted(metric, comparison.drop)
        yield Figure("Relative output error", value, comparison.interval_text())
    else:
        title = f"Relative {'rise' if metric == 'perplexity' else 'drop'} in {metric}"
        yield Figure(title, percent(comparison.drop), comparison.interval_text())
    if comparison.quantization_drop is not None:
        detail = f"pruning adds {percent(comparison.drop - comparison.quantization_drop)}"
        yield Figure("Relative drop from int8 alone", percent(comparison.quantization_drop), detail)
    for further in comparison.further_drops:
        value = "NaN" if further.drop >= WORST else percent(further.drop)
        kind = "error" if further.metric == "error" else f"drop in {further.metric}"
        yield Figure(f"Relative {kind}", value, further.subject)
