import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pruner.cli import main
from tests.mask_oracle import expected_mask

WEIGHT = np.random.default_rng(0).standard_normal((8, 12), np.float32)
RECIPE = "input: in.safetensors\noutput: out.safetensors\nsparsity: 50%\nblock: 4x2\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"fc.weight": WEIGHT, "fc.bias": np.ones(8, np.float32)}, "in.safetensors")
    Path("r.yaml").write_text(RECIPE)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return run


def written():
    return {path.name for path in Path().iterdir()} - {"in.safetensors", "r.yaml"}


def test_prune_writes_the_oracles_mask_and_inspect_sees_it(run):
    assert "48 of 96 selected weights are removed" in run("prune", "r.yaml").out
    mask = expected_mask(WEIGHT, sparsity=0.5, block=(4, 2), layout="oi")
    np.testing.assert_array_equal(load_file("out.safetensors")["fc.weight"], WEIGHT * mask)
    report = json.loads(run("inspect", "out.safetensors", "--json").out)
    assert (report["removed"], report["selected"], report["weights"]) == (48, 96, 104)


def test_flags_override_the_recipe_and_json_is_all_that_is_printed(run):
    Path("in.safetensors").rename("other.safetensors")
    flags = ["--input", "other.safetensors", "--output", "new.safetensors", "--json"]
    assert json.loads(run("prune", "r.yaml", *flags).out)["sparsity"] == 0.5
    assert written() == {"other.safetensors", "new.safetensors"}


def test_a_dry_run_writes_nothing(run):
    assert "would be removed" in run("prune", "r.yaml", "--dry-run").out
    assert not written()


def test_an_output_is_replaced_only_with_force(run):
    Path("out.safetensors").write_text("mine")
    assert "--force" in run("prune", "r.yaml", status=1).err
    assert Path("out.safetensors").read_text() == "mine"
    run("prune", "r.yaml", "--force")
    assert "fc.weight" in load_file("out.safetensors")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (RECIPE + "rules: [{match: fc.wieght}]", "nearest name is 'fc.weight'"),
        (RECIPE.replace("sparsity: 50%", "threshold: 1e-9"), "would prune nothing"),
        ("sparsity: 0.5", "no input"),
        ("sparsity: 0.5\ninput: in.safetensors", "no output"),
    ],
)
def test_a_recipe_that_does_not_fit_is_named_and_writes_nothing(run, recipe, message):
    Path("r.yaml").write_text(recipe)
    error = run("prune", "r.yaml", status=1).err
    assert error.startswith("error: r.yaml: ")
    assert message in error
    assert not written()


def test_a_warning_is_one_plain_line(run):
    Path("r.yaml").write_text(RECIPE.replace("50%", "100%"))
    assert run("prune", "r.yaml").err.startswith("warning: fc.weight loses all its weights")


def test_tensor_names_stay_text(run):
    save_file({"[bold]:smile:\x1b[2J.weight": WEIGHT}, "odd.safetensors")
    assert r"[bold]:smile:\x1b[2J.weight" in run("inspect", "odd.safetensors").out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "extra"),
    [("--help", ""), ("prune r.yaml", "blok: 1"), ("prune r.yaml", "rules: [{match: nothing}]")],
)
def test_help_and_recipe_errors_do_not_import_tensorflow(arguments, extra):
    Path("r.yaml").write_text(RECIPE + extra)
    command = [sys.executable, "-X", "importtime", "-m", "pruner", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == bool(extra)
    assert "Traceback" not in result.stderr
    assert " tensorflow\n" not in result.stderr


def test_a_checkpoint_in_place_of_the_recipe_is_explained(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["prune", "model.keras"])
    assert "recipe.yaml --input model.keras" in capsys.readouterr().err


# Sends itself a signal in the middle of writing, and again while it cleans up.
STOPPED_RUN = """
import signal, sys
from pruner.cli import main
from pruner.formats.output import staged_output
from pruner.workflows import checkpoint

def prune_checkpoint(source, output, *_, **__):
    with staged_output(output) as staged:
        try:
            signal.raise_signal(int(sys.argv[1]))
        finally:
            signal.raise_signal(int(sys.argv[1]))
            staged.write_text("half")

signal.signal(signal.SIGHUP, signal.SIG_DFL)
checkpoint.prune_checkpoint = prune_checkpoint
main(["prune", "r.yaml", "--report", "page.html"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_stop_leaves_no_partial_output(number):
    result = subprocess.run([sys.executable, "-c", STOPPED_RUN, str(int(number))], check=False)
    assert result.returncode == -number
    assert not written()
