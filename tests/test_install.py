"""The built package works away from the checkout, beside a project's own ops.py and api.py."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PACKAGES = ("pruner", "ops", "api")
PROGRAM = """
import api, ops, pruner.ops
assert (ops.MINE, api.MINE) == (True, True)
print(pruner.ops.__file__)
print(pruner.compute_mask([[1.0, 2.0]], sparsity=0.5).numpy().tolist())
"""


def test_a_wheel_built_from_the_sdist_is_complete_and_runs(tmp_path):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    for package in PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / package, source / package, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        str(path.relative_to(source)).removeprefix("pruner/")
        for package in PACKAGES
        for path in (source / package).rglob("*")
        if path.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
        wheel.extractall(site)
    assert packed == {f"pruner/{name}" for name in expected}

    project.mkdir()
    for name in ("ops.py", "api.py"):
        (project / name).write_text("MINE = True")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=project, env=environment, text=True
    )
    assert output.splitlines() == [str(site / "pruner/ops/__init__.py"), "[[False, True]]"]
