import inspect
import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import stablehlo_export, stablehlo_run
from pruner import ops

pytestmark = pytest.mark.slow

WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules.update(tensorflow=None, pruner=None, benchmarks=None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_exported_programs_run_under_jax_alone_and_a_wrong_result_shows(tmp_path):
    stablehlo_export.export(tmp_path, side=4)
    np.savez(tmp_path / "tile_axis.npz", **stablehlo_run.summarise(np.ones([4, 64])))
    runner = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, stablehlo_run.__file__, tmp_path, "--rounds=1"],
        capture_output=True,
        text=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    rows = [line.strip("| ").split(" | ") for line in runner.stdout.splitlines()[4:]]
    verdicts = {name: verdict for name, verdict, *_ in rows}
    expected = {name: "right" for name, _ in stablehlo_export.programs(4)} | {"tile_axis": "WRONG"}
    assert verdicts == expected, runner.stderr
    assert runner.returncode == 1
    # sliding_window runs the caller's model, so it is no program of its own.
    for op in dict(inspect.getmembers(ops, inspect.isfunction)).keys() - {"sliding_window"}:
        assert any(name.startswith(op) and name.endswith("gradient") for name in verdicts)
