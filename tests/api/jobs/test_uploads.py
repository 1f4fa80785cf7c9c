"""What `POST /v1/jobs` accepts and refuses. A refusal leaves nothing on the disk."""

import io
import stat
import time
import zipfile

import pytest
from pydantic import BaseModel

from pruner import PrunerError
from pruner.api.archives import open_zip, unpack
from pruner.recipes.data import Location
from pruner.recipes.locations import locations
from tests.api.jobs.helpers import (
    EMPTY_FOLDER,
    RECIPE,
    finished,
    names_in,
    post,
    submit,
    zipped,
)
from tests.api.servers import assert_refused, serving_in_thread, unfinished_post, wait_until
from tests.pruner.full_disk import disk_full_after

FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = '--b\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n{}\r\n'
BODY = PART.format("recipe", "", RECIPE) + PART.format("file", '; filename="plan"', "succeed")
END = "--b--\r\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def limited(folder):
    limits = {"max_upload": "1MiB", "max_upload_files": 20, "transfer_timeout": 1}
    with serving_in_thread(jobs_dir=folder, **limits) as client:
        yield client


@pytest.fixture
def client(limited, folder, stand_in):
    yield limited
    for job in limited.get("/v1/jobs").json():
        limited.delete(f"/v1/jobs/{job['id']}")
    wait_until(lambda: names_in(folder) == EMPTY_FOLDER)


def uploads_of(client, files):
    job = submit(client, files=files)
    finished(client, job)
    return set(client.get(f"{job}/output").json()) - {"plan"}


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = stat.S_IFLNK << 16
    return member


def test_without_a_folder_the_routes_name_the_flag(strict):
    for response in (post(strict), strict.get("/v1/jobs"), strict.delete("/v1/jobs/a")):
        assert_refused(response, 404, "--jobs-dir")


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("input: plan, output: o, sparsty: 0.5", "did you mean 'sparsity'"),
        ("input: plan, output: o, sparsity: 7", "sparsity"),
        ("output: o, sparsity: 0.5", "no input"),
        ("input: plan, sparsity: 0.5", "no output"),
        ("input: plam, output: o, sparsity: 0.5", "'plam' is not among the uploads, ['plan']"),
        ("input: plan, output: ./plan, sparsity: 0.5", "would replace an upload"),
        ("input: plan, output: o, sparsity: 0.5, method: wanda", "needs sample input"),
        ("input: plan, output: o, shrink: 0.5, evaluation: {data: x}", "evaluation.data: 'x'"),
        ("input: plan, output: o, shrink: 0.5, quantize: int8", "must end in .onnx or .tflite"),
        ("input: plan, output: o.onnx, shrink: 0.5, quantize: sparse-int8", "only for .tflite"),
        ("input: 'hf://org/name', output: o, sparsity: 0.5", "--allow-hub"),
    ],
)
def test_a_mistake_in_the_recipe_is_refused_when_it_is_posted(client, recipe, cause):
    assert_refused(post(client, f"{{{recipe}}}"), 422, cause)


def test_keys_that_depend_on_the_output_are_accepted(client):
    job = submit(client, "{input: plan, output: o.tflite, sparsity: 0.5, quantize: int8}")
    assert finished(client, job)["output"] == "o.tflite"


@pytest.mark.parametrize("path", ["{folder}/x", "../x", "a/../../x", "~/x", "file://x"])
@pytest.mark.parametrize(
    "recipe",
    [
        "input: 'PATH'\noutput: o",
        "input: plan\noutput: 'PATH'",
        "input: plan\noutput: o\ncalibration: {data: 'PATH'}",
    ],
)
def test_no_path_of_a_recipe_leads_out_of_the_folder(client, tmp_path, recipe, path):
    recipe = "sparsity: 0.5\n" + recipe.replace("PATH", path.format(folder=tmp_path))
    assert_refused(post(client, recipe), 422, "leads out of the job's folder")


def test_locations_are_found_by_their_type_at_any_depth():
    class Inner(BaseModel):
        file: Location
        label: str = "no path"

    class Outer(BaseModel):
        given: Location | None = "a"
        absent: Location | None = None
        several: tuple[Inner, ...] = (Inner(file="b"),)

    assert dict(locations(Outer())) == {("given",): "a", ("several", 0, "file"): "b"}


@pytest.mark.parametrize(
    "members",
    [
        ["a", "sub/b"],
        ["m/", "m/a", "m/sub/b"],
        ["m/a", "m/sub/b", "__MACOSX/m/._a"],
        ["m\\a", "m\\sub\\b"],
        ["./a", "./sub/b"],
    ],
    ids=["contents", "folder", "macOS", "PowerShell", "dots"],
)
def test_a_zip_becomes_the_folder_of_its_name(client, members):
    assert uploads_of(client, {"m.zip": zipped(dict.fromkeys(members, b""))}) == {"m/a", "m/sub/b"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_name_that_a_zip_does_not_mark_as_utf8_is_read(client, encoding):
    name = "café".encode(encoding)
    archive = zipped({"X" * len(name): b""}).replace(b"X" * len(name), name)
    assert uploads_of(client, {"m.zip": archive, "thé.txt": b""}) == {"m/café", "thé.txt"}


@pytest.mark.parametrize(
    ("files", "status", "cause"),
    [
        ({"../x": b""}, 422, "not a plain file name"),
        ({"...zip": zipped({"a": b""})}, 422, "not a plain file name"),
        ({"x" * 300: b""}, 422, "too long"),
        ({"m.zip": zipped({"../x": b""})}, 422, "leads out of its folder"),
        ({"m.zip": zipped({"..\\x": b""})}, 422, "leads out of its folder"),
        ({"m.zip": zipped({link("x"): b"../plan"})}, 422, "is a link"),
        ({"m.zip": zipped({"a": b"", "a/b": b""})}, 422, "have the name"),
        ({"plan.zip": zipped({"a": b""})}, 422, "have the name 'plan'"),
        ({"m.zip": zipped({"a": b"1"}, zipfile.ZIP_BZIP2)}, 422, "neither stored nor deflated"),
        ({"m.zip": zipped({"a": b"1"})[:-9]}, 422, "m.zip is truncated"),
        ({"m.zip": zipped({"a": bytes(2 << 20)})}, 413, "--max-upload"),
        ({name: zipped({"a": bytes(600_000)}) for name in ("m.zip", "n.zip")}, 413, "--max-upload"),
        ({"big": bytes(2 << 20)}, 413, "--max-upload"),
        ({"m.zip": zipped(dict.fromkeys(map(str, range(30)), b""))}, 413, "--max-upload-files"),
        (dict.fromkeys(map(str, range(30)), b""), 413, "--max-upload-files"),
    ],
)
def test_an_upload_that_is_not_plain_data_within_the_limits_is_refused(
    client, files, status, cause
):
    assert_refused(post(client, files=files), status, cause)
    assert client.get("/healthz").status_code == 200


def test_a_zip_with_any_byte_changed_unpacks_or_gets_a_clear_error(tmp_path):
    archive, refused = zipped({"name": b"some content" * 3}), 0
    for at in range(len(archive)):
        for value in (0, 0xFF):
            (path := tmp_path / "m.zip").write_bytes(
                archive[:at] + bytes([value]) + archive[at + 1 :]
            )
            try:
                with io.FileIO(path) as file, open_zip(file, "m.zip") as opened:
                    unpack(opened, "m.zip", tmp_path / f"{at}-{value}")
            except PrunerError:
                refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (BODY, "truncated"),
        (END, "recipe"),
        ("no form", "the form cannot be read"),
        (BODY + PART.format("recipe", "", RECIPE) + END, "one 'recipe'"),
        (BODY + PART.format("files", "", "") + END, "got 'files'"),
        (BODY + PART.format("file", "", "model.keras") + END, "-F file=@PATH"),
    ],
)
def test_a_malformed_form_is_refused(client, body, cause):
    assert_refused(client.post("/v1/jobs", content=body, headers=FORM), 422, cause)


def test_the_recipe_may_be_a_file_and_come_last(client):
    body = PART.format("file", '; filename="plan"', "succeed")
    body += PART.format("file", '; filename=""', "")  # A browser's unused field.
    body += PART.format("recipe", '; filename="r.yaml"', RECIPE) + END
    job = client.post("/v1/jobs", content=body, headers=FORM).headers["Location"]
    assert finished(client, job)["state"] == "succeeded"


@pytest.mark.slow
def test_an_upload_times_out_only_when_it_stalls(client):
    def slowly():
        for character in END:
            time.sleep(0.2)
            yield character.encode()

    content = (chunk for part in ([BODY.encode()], slowly()) for chunk in part)
    assert client.post("/v1/jobs", content=content, headers=FORM).status_code == 202
    with unfinished_post(client.base_url.port, "/v1/jobs", BODY, 9999, FORM) as connection:
        assert connection.getresponse().status == 408


def test_an_abandoned_upload_is_removed(client, folder):
    with unfinished_post(client.base_url.port, "/v1/jobs", BODY, 9999, FORM):
        wait_until(lambda: any(folder.glob(".*/uploads/plan")))
    wait_until(lambda: names_in(folder) == EMPTY_FOLDER)
    assert client.get("/v1/jobs").json() == []


@pytest.mark.parametrize(
    "files", [{"big": bytes(900_000)}, {"m.zip": zipped({"a": bytes(900_000)})}]
)
def test_a_full_disk_is_a_clear_error_and_the_next_job_runs(client, folder, files):
    with disk_full_after(800_000):
        response = post(client, files=files)
    assert_refused(response, 507, "cannot store the upload")
    assert str(folder) not in response.text
    assert finished(client, submit(client, files=files))["state"] == "succeeded"
