"""The examples of docs/api.md and the README's commands run in order, against a real server."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np

from pruner import Report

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


def test_the_commands_of_the_readme_work(server, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    page = (ROOT / "README.md").read_text().replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    script = "".join(re.findall(r"^```bash\n(.*?)^```", page, re.M | re.S))
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    assert "80.0%" in printed
    assert '"mask":[[false,false,true,true],[false,false,true,true]]' in printed
    assert "hidden_1/kernel" in (tmp_path / "report.html").read_text()
