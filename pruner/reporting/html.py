"""A report as one self-contained page."""

import base64
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from pruner.reporting import terminal
from pruner.reporting.data import ReportData, TensorReport
from pruner.reporting.figures import comparison_figures
from pruner.reporting.plot import plot_of
from pruner.reporting.terminal import is_notable


def as_html(report: ReportData) -> str:
    """Return the page. It loads nothing, and shows every name as text."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        cells=terminal.cells,
        group_cells=terminal.group_cells,
        layer_cells=terminal.layer_cells,
        png_url=_png_url,
        visible=_visible,
    )
    source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        report=report,
        totals=terminal.totals(report),
        figures=comparison_figures(report.comparison) if report.comparison else [],
        counted="Removed" if terminal.has_blocks(report) or report.is_structured else "Zeros",
        plot=plot_of(report.candidates) if report.candidates else None,
        rules=terminal.rules_as_yaml(report).splitlines(),
        notable=[tensor for tensor in report.tensors if is_notable(tensor)],
        others=[tensor for tensor in report.tensors if not is_notable(tensor)],
    )


def as_frame(report: ReportData) -> str:
    """Return the page in a frame, which keeps its styles and script apart from a notebook's."""
    height = min(720, 290 + 64 * sum(map(is_notable, report.tensors)))
    frame = Markup(
        '<iframe title="Pruning report" sandbox="allow-scripts" srcdoc="{}" '
        'style="width: 100%; height: {}px; border: 0"></iframe>'
    )
    return str(frame.format(as_html(report), height))


def _png_url(tensor: TensorReport) -> str:
    return "data:image/png;base64," + base64.b64encode(tensor.picture or b"").decode()


def _visible(text: str) -> str:
    return terminal.printable(text).plain
