import io
import tempfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import pruner
from benchmarks.api_client import to_npy
from pruner.api import uploads
from tests.api.servers import assert_refused, wait_until

RECIPE = """
sparsity: 75%
block: 4x4
allocation: global
rules:
  - {match: "head.*", pattern: 2:4}
"""
rng = np.random.default_rng(0)
TENSORS = {
    "fc.weight": rng.standard_normal((16, 32), np.float32),
    "fc.bias": np.ones(16, np.float32),
    "head.weight": rng.standard_normal((8, 16)).astype(np.float16),
}


def npz(tensors, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, values in tensors.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), to_npy(values), compression)
    return file.getvalue()


FILES = {"model.safetensors": safetensors.numpy.save(TENSORS), "model.npz": npz(TENSORS)}


def upload(client, name="model.npz", content=None, recipe="sparsity: 0.5", **query):
    files = {"file": (name, FILES[name] if content is None else content)}
    return client.post("/v1/prune", files=files, data={"recipe": recipe}, params=query)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_the_file_and_the_reports_equal_the_librarys(client, name, tmp_path):
    source, output = tmp_path / name, tmp_path / f"pruned-{name}"
    source.write_bytes(FILES[name])
    (tmp_path / "recipe.yaml").write_text(RECIPE, "utf-16")
    recipe = pruner.Recipe.from_yaml(tmp_path / "recipe.yaml")
    report = pruner.prune_checkpoint(source, output, recipe)

    files = {"file": (name, FILES[name]), "recipe": ("recipe.yaml", RECIPE.encode("utf-16"))}
    response = client.post("/v1/prune", files=files)
    assert response.content == output.read_bytes()
    assert int(response.headers["X-Pruner-Removed"]) == report.removed == 384 + 64
    assert int(response.headers["X-Pruner-Selected"]) == report.selected
    assert float(response.headers["X-Pruner-Model-Sparsity"]) == report.model_sparsity

    plan = pruner.prune_checkpoint(source, None, recipe, dry_run=True)
    assert upload(client, name, recipe=RECIPE, dry_run=True).text == plan.model_dump_json()


def test_warnings_are_counted_in_a_header(client):
    assert upload(client, recipe='{"sparsity": 1}').headers["X-Pruner-Warnings"] == "2"


@pytest.mark.parametrize("key", ["input", "output", "calibration"])
def test_a_recipe_cannot_name_a_path(client, key, tmp_path):
    path = tmp_path / "mine.npz"
    value = f"{{data: {path}}}" if key == "calibration" else path
    assert_refused(upload(client, recipe=f"sparsity: 0.5\n{key}: {value}"), 422, f"remove {key}")
    assert not path.exists()


def test_the_uploads_name_is_not_used_and_nothing_stays_on_disk(strict, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    response = upload(strict, "../../escaped.NPZ", FILES["model.npz"])
    assert response.headers["Content-Disposition"] == 'attachment; filename="pruned.npz"'
    refused = upload(strict, content=b"damaged")
    assert refused.json()["detail"].startswith("upload.npz is truncated")
    wait_until(lambda: list(tmp_path.rglob("*")) == [scratch])


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ({"name": "model.pt", "content": b"x"}, 422, "must end in .safetensors or .npz"),
        ({"name": "m.safetensors.index.json", "content": b"{}"}, 422, "must end in"),
        ({"name": "model.safetensors", "content": b"not one at all"}, 422, "not safetensors"),
        ({"content": npz({"w": np.array([{}])})}, 422, "pickle"),
        ({"content": npz({"w": np.full((2, 2), np.nan)})}, 422, "w holds NaN"),
        ({"content": npz({"w": np.ones((1,) * 6)})}, 422, "more than 5 axes"),
        ({"content": npz(TENSORS, zipfile.ZIP_BZIP2)}, 422, "stored or deflated"),
        ({"content": npz({"w": np.zeros((999, 999))})}, 413, "decompressed checkpoint"),
        ({"content": bytes(70_000)}, 413, "--max-body"),
        ({"recipe": "sparsty: 0.5"}, 422, "did you mean 'sparsity'?"),
        ({"recipe": "/etc/hostname"}, 422, "expected `key: value` lines"),
        ({"recipe": "!!python/name:builtins.print ''"}, 422, "constructor"),
        ({"recipe": "{sparsity: 0.5, method: wanda}"}, 422, "calibration"),
        ({"recipe": f"rules: [match: {['*'] * 1001}]"}, 413, "1000 globs"),
        ({"dryrun": 1}, 422, "did you mean 'dry_run'?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_upload(strict, arguments, status, cause):
    assert_refused(upload(strict, **arguments), status, cause)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("limit", "value"), [("MAX_TENSORS", 2), ("MAX_INDEX_BYTES", 100)])
def test_too_many_tensors(strict, monkeypatch, name, limit, value):
    monkeypatch.setattr(uploads, limit, value)
    assert_refused(upload(strict, name), 413, "tensors")


def test_bad_form(client):
    file = {"file": ("model.npz", FILES["model.npz"])}
    assert_refused(client.post("/v1/prune", files=file), 422, "'file' and 'recipe'")
    as_text = {"file": (None, "model.npz"), "recipe": (None, "sparsity: 0.5")}
    assert_refused(client.post("/v1/prune", files=as_text), 422, "-F file=@PATH")
    no_boundary = {"Content-Type": "multipart/form-data"}
    assert_refused(client.post("/v1/prune", content=b"x", headers=no_boundary), 422, "boundary")
    assert_refused(client.post("/v1/prune", json={}), 415, "multipart/form-data")


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
@settings(max_examples=60)
@given(at=st.integers(-220, 220), byte=st.integers(0, 255))
def test_a_damaged_file_is_never_a_server_error(client, name, at, byte):
    content = bytearray(FILES[name])
    content[at] = byte
    assert upload(client, name, bytes(content)).status_code in (200, 413, 422)
