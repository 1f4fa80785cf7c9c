"""Real workers. Those here end before they would import TensorFlow, so they are quick."""

import base64
import hashlib
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save

from pruner import PrunerError, Recipe, prune_checkpoint
from pruner.api.jobs.sandbox import landlock_version
from tests.api.jobs.helpers import finished, submit, zipped
from tests.api.servers import assert_refused

pytestmark = pytest.mark.slow

WEIGHT = np.ones((4, 4), np.float32)


def test_a_damaged_file_fails_with_the_commands_error(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.h5").write_bytes(damaged := b"\x89HDF\r\n\x1a\n" + bytes(100))
    with pytest.raises(PrunerError) as local:
        prune_checkpoint("m.h5", "out.h5", Recipe(sparsity=0.5))
    job = submit(client, "{input: m.h5, output: out.h5, sparsity: 0.5}", {"m.h5": damaged})
    assert finished(client, job)["error"] == str(local.value)
    assert client.get("/healthz").status_code == 200


def test_an_error_about_the_output_has_no_path_of_the_server(client):
    files = {"m.safetensors": save({"fc.weight": WEIGHT})}
    job = submit(client, "{input: m.safetensors, output: a/o.npz, sparsity: 0.5}", files)
    assert finished(client, job)["error"].endswith("cannot be named a/o.npz")


def test_a_shard_index_cannot_name_another_file(client, tmp_path):
    (other := tmp_path / "other.safetensors").write_bytes(save({"fc.weight": WEIGHT}))
    index = json.dumps({"weight_map": {"fc.weight": str(other)}})
    files = {"m.zip": zipped({"model.safetensors.index.json": index})}
    job = submit(client, "{input: m, output: o, sparsity: 0.5}", files)
    assert finished(client, job)["state"] == "failed"


def test_the_page_runs_its_script_alone_and_no_upload_is_imported(client):
    name = "<script>alert(1)</script>.weight"
    files = {"m.safetensors": save({name: WEIGHT})}
    files |= {f"{module}.py": b"raise SystemExit" for module in ("safetensors", "jinja2", "h5py")}
    job = submit(client, "{input: m.safetensors, sparsity: 0.5}", files, dry_run=True)
    assert finished(client, job)["report"]["tensors"][0]["name"] == name
    assert_refused(client.get(f"{job}/output"), 404, "dry run")

    page = client.get(f"{job}/report.html")
    [script] = re.findall("<script>(.*?)</script>", page.text, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert "alert(1)" not in script
    assert page.headers["Content-Security-Policy"].endswith(f"script-src 'sha256-{digest}'")


CONFINED = """
import socket, sys
from pathlib import Path
from pruner.api.jobs.sandbox import confine

def is_allowed(action):
    try:
        action()
    except PermissionError:
        return False
    return True

listener = socket.create_server(("127.0.0.1", 0))
confine([Path("uploads")], writable=Path("attempt"))
for folder in ("uploads", "attempt", "other"):
    file = Path(folder, "file")
    print(folder, is_allowed(file.read_bytes), is_allowed(lambda: file.write_text("new")))
print("network", is_allowed(lambda: socket.create_connection(listener.getsockname())))
"""


@pytest.mark.skipif(not landlock_version(), reason="this system lacks Landlock")
def test_a_confined_process_reaches_only_its_job(tmp_path):
    for name in ("uploads", "attempt", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    printed = subprocess.check_output([sys.executable, "-Pc", CONFINED], cwd=tmp_path, text=True)
    assert printed.splitlines() == [
        "uploads True False",
        "attempt True True",
        "other False False",
        f"network {landlock_version() < 4}",
    ]
