"""`pruner prune --server`, compared with the same command without that flag."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner.cli import client as job_client
from pruner.cli import main
from tests.api.jobs.helpers import EMPTY_FOLDER, folder_of, names_in
from tests.api.servers import serving_in_thread, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("PRUNER_API_TOKEN", raising=False)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["prune", *map(str, arguments)])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def waiting_recipe(stand_in):
    """`r.yaml` runs until its job gets a file `go`."""
    Path("plan").write_text("wait")
    Path("r.yaml").write_text("{input: plan, output: out.json, sparsity: 0.5}")


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def running_job(client):
    wait_until(lambda: any(job["stage"] == "Working" for job in client.get("/v1/jobs").json()))
    return client.get("/v1/jobs").json()[0]["id"]


def test_a_keras_model_with_data_in_other_folders_is_pruned_as_it_is_locally(client, run):
    keras.utils.set_random_seed(0)
    layers = [keras.Input([8]), keras.layers.Dense(16, "relu"), keras.layers.Dense(4)]
    keras.Sequential(layers).save("modèle 1.keras")
    for seed, name in enumerate(("train", "dev")):
        Path("..", name).mkdir()
        np.savez(f"../{name}/x.npz", np.random.default_rng(seed).random((64, 8), np.float32))
    recipe = {"input": "modèle 1.keras", "sparsity": 0.5, "block": "2x2"}
    recipe |= {"calibration": {"data": "../train/x.npz"}, "evaluation": {"data": "../dev/x.npz"}}
    Path("r.yaml").write_text(json.dumps(recipe))

    flags = ["--server", client.base_url, "--report", "page.html"]
    remote = json.loads(run("r.yaml", "--json", "--output", "remote.keras", *flags).out)
    local = json.loads(run("r.yaml", "--json", "--output", "local.keras").out)
    assert remote["removed"] == local["removed"] == 96
    assert remote["comparison"]["drop"] == pytest.approx(local["comparison"]["drop"], abs=1e-4)
    weights = [keras.saving.load_model(f"{n}.keras").get_weights() for n in ("remote", "local")]
    for actual, expected in zip(*weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert "data:image/png" in Path("page.html").read_text()


def test_an_output_of_several_files_is_the_local_one(client, run):
    kernel = tf.Variable(np.arange(16, dtype=np.float32).reshape(4, 4))
    tf.train.Checkpoint(kernel=kernel).write("in/step-1")
    Path("r.yaml").write_text("{input: in/step-1, sparsity: 1}")
    remote = run("r.yaml", "--json", "--output", "remote/pruned", "--server", client.base_url)
    assert remote == run("r.yaml", "--json", "--output", "local/pruned")
    assert "loses all its weights" in remote.err
    assert contents("remote") == contents("local")


def test_a_hugging_face_folder_is_shrunk_as_it_is_locally(client, run):
    from tests.pruner.models.transformers.folders import make_folder

    make_folder("model", "distilbert")
    Path("r.yaml").write_text("{input: model, shrink: 0.5}")
    remote = run("r.yaml", "--json", "--output", "remote", "--server", client.base_url)
    assert remote.out == run("r.yaml", "--json", "--output", "local").out
    assert contents("remote") == contents("local")


@pytest.mark.parametrize(
    ("recipe", "flag", "status"),
    [
        ("input: ../m.npz, rules: [{match: fc.wieght}]", "--force", 1),
        ("input: ../m.npz, calibration: {data: none.npz}", "--dry-run", 1),
        ("input: ../m.npz", "--dry-run", 0),
        ("input: ../none.npz", "--force", 1),
    ],
)
def test_errors_and_dry_runs_read_as_they_do_locally(client, run, recipe, flag, status):
    np.savez("../m.npz", **{"fc.weight": np.ones((4, 4), np.float32)})
    Path("r.yaml").write_text(f"{{{recipe}, output: out/o.npz, sparsity: 0.5}}")
    remote = run("r.yaml", flag, "--server", client.base_url, status=status)
    assert remote == run("r.yaml", flag, status=status)
    assert names_in(Path()) == ["r.yaml"]


def test_what_keeps_a_job_from_starting_is_named(run, strict, waiting_recipe, monkeypatch):
    assert "--ray cannot go" in run("r.yaml", "--server", "x", "--ray", "auto", status=1).err
    assert "needs a URL" in run("r.yaml", "--server", "somewhere", status=1).err
    assert "--jobs-dir" in run("r.yaml", "--server", strict.base_url, status=1).err
    with serving_in_thread(api_token="secret") as guarded:
        assert "PRUNER_API_TOKEN" in run("r.yaml", "--server", guarded.base_url, status=1).err
    monkeypatch.setattr(job_client, "FIRST_CONTACT_SECONDS", 0)
    assert "cannot be reached" in run("r.yaml", "--server", guarded.base_url, status=1).err
    Path("out.json").write_text("mine")
    assert "--force" in run("r.yaml", "--server", strict.base_url, status=1).err


def test_it_waits_out_a_restart(run, serve, folder, waiting_recipe, monkeypatch):
    monkeypatch.setenv("PRUNER_API_TOKEN", "secret")
    monkeypatch.setattr(job_client, "OUTAGE_SECONDS", 30)
    with ThreadPoolExecutor() as pool:
        with serve(api_token="secret") as client:
            client.headers["Authorization"] = "Bearer secret"
            command = pool.submit(run, "r.yaml", "--server", client.base_url)
            job = running_job(client)
        with serve(api_token="secret", port=client.base_url.port):
            (folder_of(folder, job) / "go").touch()
            command.result()
    assert json.loads(Path("out.json").read_text()) == {"pruner-input/plan": 4}


@pytest.mark.parametrize(("number", "kept"), [(signal.SIGINT, False), (signal.SIGHUP, True)])
def test_ctrl_c_deletes_the_job_but_a_closed_terminal_does_not(
    serve, folder, waiting_recipe, number, kept
):
    program = (
        "import signal; from pruner.cli import main; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "signal.signal(signal.SIGINT, signal.default_int_handler); main()"
    )
    with serve() as client, Path("../imports").open("w") as imports:
        command = [sys.executable, "-X", "importtime", "-c", program, "prune", "r.yaml"]
        with subprocess.Popen([*command, f"--server={client.base_url}"], stderr=imports) as process:
            running_job(client)
            process.send_signal(number)
        assert process.returncode
        assert (names_in(folder) != EMPTY_FOLDER) == kept
    assert names_in(Path()) == ["plan", "r.yaml"]
    imported = {line.split()[-1] for line in Path("../imports").read_text().splitlines() if line}
    assert "httpx" in imported
    assert not imported & {"tensorflow", "keras", "fastapi"}
