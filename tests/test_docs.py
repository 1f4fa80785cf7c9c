"""Runs the Python examples of the manual and of the docstrings."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

from pruner import Recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_A_SERVER = "api.md"  # tests/api runs its examples


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name != NEEDS_A_SERVER], ids=lambda p: p.name
)
def test_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # From a real file, because AutoGraph reads the source of a `tf.function`.
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)))
    assert re.search(r"^\s*(assert |np\.testing)", script.read_text(), re.MULTILINE)
    exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("text", [text for page in PAGES for text in examples(page, "yaml")])
def test_recipes_are_valid(text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    assert Recipe.from_yaml(tmp_path / "recipe.yaml").sparsity


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_docstring_examples():
    sources = [*ROOT.glob("pruner/**/*.py"), *ROOT.glob("pruner/ops/*.py")]
    names = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in sources
        if ">>> " in path.read_text()
    }
    results = [doctest.testmod(importlib.import_module(name)) for name in sorted(names)]
    assert results
    assert not any(result.failed for result in results)
