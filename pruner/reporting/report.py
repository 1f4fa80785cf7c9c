"""The result of every entry point, which shows itself in a terminal and in a notebook."""

from pruner.reporting.data import Candidate, GroupReport, ReportData, TensorReport
from pruner.reporting.html import as_frame
from pruner.reporting.terminal import plain_text, render

__all__ = ["Candidate", "GroupReport", "Report", "TensorReport"]


class Report(ReportData, frozen=True):
    """Totals and a row per tensor. Print it for a table, or call `model_dump_json()`."""

    def __str__(self) -> str:
        return plain_text(render(self))

    def _repr_html_(self) -> str:
        return as_frame(self)
