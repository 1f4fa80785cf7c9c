"""The examples of docs/api.md run in order, against a real server."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pruner import Report

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_the_curl_and_python_examples_work(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    page = (
        (ROOT / "docs" / "api.md").read_text().replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    )
    namespace = {}
    for language, code in re.findall(r"^```(bash|python)\n(.*?)^```", page, re.M | re.S):
        if language == "python":
            exec(code, namespace)
        else:
            printed = subprocess.check_output(["bash", "-eo", "pipefail", "-c", code], text=True)
            assert printed.splitlines() == re.findall(r"^# (.*)", code, re.M)

    np.testing.assert_array_equal(np.load("tiled.npy"), np.tile(namespace["weights"], (2, 1)))
    assert Report.model_validate_json(Path("report.json").read_text()).sparsity == 0.75
