import base64
import io
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from pruner.cli import main
from pruner.reporting.comparison import Comparison, FurtherDrop, Speedup
from pruner.reporting.html import as_html
from pruner.reporting.report import Report, TensorReport
from pruner.weights.tensors import TensorInfo

MARKUP = "</th><script>alert(1)</script>\"'&amp;{{ 7 * 7 }}"
KEPT = np.array([[1, 0, 0], [1, 1, 0]], np.float32)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def row(name, shape=(10, 10), **outcome):
    return TensorReport.of(TensorInfo(name, shape, "float32", "kernel", "io"), **outcome)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file({"fc.weight": KEPT.T.copy(), "fc.bias": np.ones(3, np.float32)}, "in.safetensors")
    Path("r.yaml").write_text("input: in.safetensors\noutput: out.safetensors\nsparsity: 0.5\n")

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return run


@pytest.mark.parametrize("command", [("inspect", "in.safetensors"), ("prune", "r.yaml")])
def test_the_page_shows_totals_and_the_mask_and_loads_nothing(run, command):
    printed = run(*command, "--json", "--report", "pages/report.html").out
    assert json.loads(printed)["removed"] == 3
    page = Parsed(Path("pages/report.html").read_text("utf-8"))
    assert {"fc.weight", "fc.bias", "50.0%", "33.3%"} <= set(page.texts)
    links = [value for _, tag in page.tags for key, value in tag.items() if key in ("src", "href")]
    assert all(link.startswith("data:") for link in links)
    png = base64.b64decode(page.all("img")[0]["src"].partition(",")[2])
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), KEPT * 255)


def test_a_dry_run_writes_only_the_page(run):
    Path("r.yaml").write_text("input: in.safetensors\nthreshold: 0.5\n")
    run("prune", "r.yaml", "--dry-run", "--report", "plan.html")
    assert {"Pruning report: dry run", "unknown"} <= set(
        Parsed(Path("plan.html").read_text("utf-8")).texts
    )
    assert {path.name for path in Path().iterdir()} == {"in.safetensors", "plan.html", "r.yaml"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--report in.safetensors", "ends in .html"),
        ("--report out.safetensors", "ends in .html"),
        ("--report folder.html", "ends in .html"),
        ("--report same.html --output ./same.html", "overlaps the output"),
        ("--report new/report.html --output new", "overlaps the output"),
        ("--report to-input.html", "would replace the input"),
        ("--report to-recipe.html", "would replace the input"),
        ("--report r.yaml/report.html", "r.yaml"),
    ],
)
def test_a_bad_path_is_refused_before_the_work(run, monkeypatch, flags, message):
    Path("folder.html").mkdir()
    Path("to-input.html").symlink_to("in.safetensors")
    Path("to-recipe.html").hardlink_to("r.yaml")
    before = sorted(Path().iterdir())
    monkeypatch.setattr("pruner.workflows.checkpoint.prune_checkpoint", None)
    assert message in run("prune", "r.yaml", "--force", *flags.split(), status=1).err
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize("command", [("inspect", "in.safetensors"), ("prune", "r.yaml")])
def test_a_page_is_replaced_only_with_force(run, command):
    Path("mine.html").write_text("mine")
    assert "--force" in run(*command, "--report", "mine.html", status=1).err
    assert not Path("out.safetensors").exists()
    run(*command, "--report", "mine.html", "--force")
    assert "fc.weight" in Path("mine.html").read_text("utf-8")


def test_a_failed_run_leaves_no_page(run):
    run("inspect", "absent.safetensors", "--report", "report.html", status=1)
    assert not Path("report.html").exists()


def test_names_notes_and_warnings_stay_text():
    rows = (row(MARKUP, removed=1, note=MARKUP), row("a\u202eb\ud800", removed=1))
    page = Parsed(as_html(Report(tensors=rows, warnings=(MARKUP,))).encode().decode())
    assert page.texts.count(MARKUP) == 3
    assert r"a\u202eb\ud800" in page.texts
    assert len(page.all("script")) == 1


def test_errors_show_only_where_known():
    assert "Error" not in Parsed(as_html(Report(tensors=(row("a", removed=1),)))).texts
    texts = Parsed(as_html(Report(tensors=(row("a", removed=1, error=0.123),)))).texts
    assert {"Error", "12.3%"} <= set(texts)


def test_a_notebook_gets_the_same_page_in_a_frame():
    report = Report(tensors=(row(MARKUP, removed=1),))
    ((tag, attributes),) = Parsed(report._repr_html_()).tags
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    assert attributes["srcdoc"] == as_html(report)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_sorts_by_value_with_blanks_last(tmp_path):
    rows = (
        row("layer10", (100, 10), removed=90),
        row("head", (30, 30), skipped="rule 1"),
        row("layer2", (10, 10), removed=100),
        row("layer1", (200, 100), removed=10_000),
    )
    clicks = """<script>
      document.title = JSON.stringify(["Tensor", "Weights", "Zeros", "Zeros"].map(label => {
        [...document.querySelectorAll("button")].find(b => b.textContent === label).click();
        return [...document.querySelectorAll("tbody th")].map(th => th.textContent).join(" ");
      }));
    </script>"""
    page = tmp_path / "report.html"
    page.write_text(as_html(Report(tensors=rows)) + clicks, "utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it.
    command = ["chromium", *flags, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    assert json.loads(next(filter(None, Parsed(dom).texts))) == [
        "head layer1 layer2 layer10",
        "layer2 head layer10 layer1",
        "layer10 layer1 layer2 head",
        "layer2 layer1 layer10 head",
    ]


def test_the_page_says_what_each_figure_of_a_comparison_is_measured_against():
    box = FurtherDrop(subject=f"output {MARKUP}", metric="error", drop=0.2, is_other_output=True)
    quality = Comparison(
        samples=9,
        metric="f1",
        dense=0.8,
        pruned=0.78,
        drop=0.025,
        drop_interval=(0.01, 0.04),
        further_drops=(box,),
    )
    comparison = quality.with_gain(
        Speedup(1.7, 32, 28, 2),
        4,
        baseline="dense export",
        file_size=41_200_000,
        export_times_faster=4.6,
        quantization_drop=0.001,
    )
    page = Parsed(as_html(Report(tensors=(row("a", removed=5),), comparison=comparison)))
    assert {
        "against the dense export; batches of 32 × 28 tokens, on 2 threads",
        "4.60×",
        "41.2 MB",
        "25% of the dense export",
        "95% interval 1.0% to 4.0%",
        "pruning adds 2.4%",
        box.subject,
    } <= set(page.texts)
    assert len(page.all("script")) == 1
