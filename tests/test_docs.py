"""Runs the Python examples and shell commands of the manual, and the docstrings' examples.

`pytest tests/test_docs.py -k unrun -v` lists the commands that are not run, with the reasons.
"""

import doctest
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
from contextlib import ExitStack
from itertools import filterfalse
from pathlib import Path

import pytest
import typer

from pruner import Recipe, cli
from tests.api.servers import serving_in_thread
from tests.shell_examples import LANGUAGES, commands_in, reason_not_to_run, run_command, words_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TESTED_WITH_THE_SERVER = "api.md"  # tests/api also compares what its examples print.
SERVER = "127.0.0.1:8000"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(page, language):
    return [code for own, code in blocks(page) if own == language]


def commands(page):
    return [c for block in blocks(page) if block[0] in LANGUAGES for c in commands_in(*block)]


def has_something_to_run(page):
    runnable = examples(page, "python") or not all(map(reason_not_to_run, commands(page)))
    return runnable and page.name != TESTED_WITH_THE_SERVER


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_something_to_run, PAGES)), ids=lambda p: p.name)
def test_examples_run_in_order_and_their_assertions_hold(page, tmp_path, monkeypatch):
    """A page has the project's `configs` and `examples`, and its last recipe as `recipe.yaml`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, folder)
    if python := "".join(examples(page, "python")):
        assert re.search(r"^\s*(assert |np\.testing)", python, re.MULTILINE)

    namespace = {"__name__": "__main__"}
    with ExitStack() as servers:
        for number, (language, code) in enumerate(blocks(page)):
            if SERVER in code:
                address = servers.enter_context(serving_in_thread()).base_url.netloc.decode()
                code = code.replace(SERVER, address)
            if language == "yaml":
                Path("recipe.yaml").write_text(code)
            elif language == "python":
                # From a real file, because AutoGraph reads the source of a `tf.function`.
                script = tmp_path / f"example_{number}.py"
                script.write_text(code)
                exec(compile(code, script, "exec"), namespace)
            elif language in LANGUAGES:
                for command in filterfalse(reason_not_to_run, commands_in(language, code)):
                    run_command(command)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, id=f"{page.name}: {shlex.join(words_of(command))}: {reason}")
        for page in PAGES
        for command in commands(page)
        if (reason := reason_not_to_run(command))
    ],
)
def test_unrun_commands_name_what_exists(command):
    match words_of(command):
        case ["pruner", name, *arguments]:
            typer.main.get_command(cli.app).commands[name].make_context(name, arguments)
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True)
        case ["pip", *_]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = {e for own in re.findall(r"\.\[(.*?)\]", command) for e in own.split(",")}
            assert extras <= project["optional-dependencies"].keys()
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case ["python", script, *_]:
            assert (ROOT / script).is_file()
        case [program, *_]:
            pytest.skip(f"nothing here can check {program}")


@pytest.mark.parametrize("text", [text for page in PAGES for text in examples(page, "yaml")])
def test_recipes_are_valid(text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    recipe = Recipe.from_yaml(tmp_path / "recipe.yaml")
    assert recipe.amount or recipe.shrinks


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
