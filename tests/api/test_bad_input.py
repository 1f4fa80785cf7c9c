"""Bad input gets a short 4xx that names the cause."""

import gzip
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib import format as npy

from benchmarks.api_client import JSON, NPY, to_npy
from tests.api.servers import assert_refused, post_npy, unfinished_post

ONES = to_npy(np.ones((4, 4), np.float32))
VOXEL = {"strides": 1, "padding": "SAME"}


def header(shape, descr="<f4"):
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"shape": shape, "descr": descr, "fortran_order": False})
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ('"weights": [[1, 2], [3]]', "ragged: axis 1 has 1 or 2 items"),
        ('"weights": [[1, 2], 3]', "ragged"),
        ('"weights": [[1, NaN]]', "NaN"),
        ('"weights": [[1, -Infinity]]', "infinity"),
        ('"weights": [[1, 1e39]]', "does not fit dtype float32"),
        (f'"weights": [[1, {10**400}]]', "does not fit dtype float32"),
        ('"weights": [[1, 1.5]], "dtype": "int32"', "does not fit dtype int32"),
        ('"weights": [[1, 300]], "dtype": "uint8"', "does not fit dtype uint8"),
        ('"weights": [[1, "2"]]', "holds text"),
        ('"weights": [[1, null]]', "holds null"),
        ('"weights": [[1, true]]', "holds true or false"),
        ('"weights": {"a": 1}', "holds an object"),
        ('"weights": [1, 2]', "no inputs and outputs"),
        ('"weights": [[]]', "no inputs and outputs"),
        ('"weights": [[1]], "dtype": "object"', "dtype: unknown value"),
        ('"weights": [[1]], "blocks": [1, 1]', "did you mean 'block'?"),
        ('"weights": [[1]], "\\ud800": 1', "unknown key"),
        ('"weights": [[1]], "threshold": 1', "exclude each other"),
        ('"weights": [[1]], "sparsity": 0.1', "'sparsity' is given twice"),
        ('"weights": [[1]],', "not valid JSON"),
        (f'"weight": {[[0.125] * 999]}', "did you mean 'weights'?"),
        ('"block": [1, 1]', "weights: Field required"),
        (f'"weights": {"[" * 9}1{"]" * 9}', "more than 8 axes"),
        (f'"weights": {"[" * 99_999}', "nesting"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_json(client, members, cause):
    body = f'{{"sparsity": 0.5, {members}}}'
    assert_refused(client.post("/v1/masks", content=body, headers=JSON), 422, cause)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not .npy"),
        (b'{"weights": [[1]]}', "not .npy"),
        (ONES[:40], "header is truncated"),
        (ONES.replace(b"(4, 4)", b"(4, 4("), "damaged"),
        (ONES[:-1], "truncated: it holds 63 of the 64 bytes"),
        (ONES + b"\0", "holds more than the 64 bytes"),
        (header((-4, -4)) + bytes(64), "damaged"),
        (header((True, 4)) + bytes(16), "damaged"),
        (header((1,) * 9) + bytes(4), "more than 8 axes"),
        (to_npy(np.array([[{}]])), "pickle"),
        (to_npy(np.array([["a"]])), "holds str32"),
        (to_npy(np.array([[1, np.nan]])), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_npy(client, body, cause):
    assert_refused(post_npy(client, "masks", body, sparsity=0.5), 422, cause)


@settings(max_examples=100)
@given(st.integers(0, 75), st.integers(0, 255))
def test_a_damaged_npy_header_is_never_a_server_error(client, at, byte):
    body = ONES[:at] + bytes([byte]) + ONES[at + 1 :]
    assert post_npy(client, "tile", body, reps=[1, 2]).status_code in (200, 413, 422)


SIZES = st.sampled_from([1, 1, 1, 2, 2, 3, 0, -1, 2**31 - 1, 2**62, -(2**63), 2**64])


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data(), st.sampled_from(["tile", "expand-tensor", "expand-size", "patches"]))
def test_odd_shapes_and_sizes_are_never_a_server_error(strict, data, route):
    rank = 5 if route == "patches" else data.draw(st.integers(0, 5))
    shape = data.draw(st.tuples(*[st.sampled_from([1, 2, 3, 0])] * rank))
    if route == "patches":
        options = {name: data.draw(SIZES) for name in ("ksizes", "strides", "rates")}
        options["padding"] = data.draw(st.sampled_from(["SAME", "VALID"]))
    else:
        name = {"tile": "reps", "expand-tensor": "block_dims", "expand-size": "sizes"}[route]
        options = {name: list(data.draw(st.tuples(*[SIZES] * rank)))}
    response = post_npy(strict, route, np.ones(shape, np.float32), **options)
    assert response.status_code in (200, 413, 422)


@pytest.mark.parametrize(
    ("route", "members"),
    [
        ("tile", {"input": [[1]], "reps": [10**6, 10**6]}),
        ("tile", {"input": [[1]], "reps": [10**12, 0]}),
        ("expand-tensor", {"input": [1], "block_dims": [2**62]}),
        ("expand-size", {"input": [1], "sizes": [10**10]}),
        ("patches", {"input": [[[[[1]]]]], "ksizes": 5000, **VOXEL}),
        (
            "fold",
            {"patches": [[[[[1]]]]], "output_shape": [1, 5000, 5000, 5000, 1], "ksizes": 1}
            | {**VOXEL, "strides": 5000},
        ),
    ],
)
def test_a_tiny_request_for_a_huge_result(client, route, members):
    assert_refused(client.post(f"/v1/{route}", json=members), 413, "1.0GiB (--max-output)")


@pytest.mark.parametrize(
    ("path", "start", "length", "limit"),
    [
        ("/v1/tile?reps=1", b"", 2**30 + 1, "--max-body"),
        ("/v1/tile?reps=1", header((2**40,)), 999, "--max-body"),
        ("/v1/tile?reps=1,1", header((0, 2**60)), 999, "--max-body"),
        ("/v1/tile?reps=1000", header((2**20,)), 2**23, "--max-output"),
    ],
    ids=["length", "shape", "empty shape", "result"],
)
def test_limits_apply_before_the_data_arrives(server, path, start, length, limit):
    with unfinished_post(server.port, path, start, length) as connection:
        response = connection.getresponse()
        assert response.status == 413
        assert limit in response.read().decode()


def test_the_json_limit_holds_for_chunks_gzip_and_replies(strict):
    body = b'{"input": [1], "reps": [1]}'.ljust(16 * 1024)
    assert strict.post("/v1/tile", content=body, headers=JSON).status_code == 200

    chunked = strict.post("/v1/tile", content=iter([body, b" "]), headers=JSON)
    assert_refused(chunked, 413, "16.0KiB (--max-json)")
    headers = {**JSON, "Content-Encoding": "gzip"}
    inflated = strict.post("/v1/tile", content=gzip.compress(body * 300), headers=headers)
    assert_refused(inflated, 413, "the decompressed body")

    request = {"input": [1], "reps": [5000]}
    assert_refused(strict.post("/v1/tile", json=request), 413, "use application/x-npy")
    assert strict.post("/v1/tile", json=request, headers={"Accept": NPY["Accept"]}).is_success


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (ONES, {"Content-Type": "text/plain"}, 415, "application/json or application/x-npy"),
        (ONES, {"Content-Encoding": "br"}, 415, "gzip or none"),
        (ONES, {"Content-Encoding": "gzip"}, 422, "not valid gzip"),
        (gzip.compress(ONES)[:-3], {"Content-Encoding": "gzip"}, 422, "truncated"),
        (gzip.compress(ONES) + b"x", {"Content-Encoding": "gzip"}, 422, "truncated"),
        (gzip.compress(ONES) + b"more", {"Content-Encoding": "gzip"}, 422, "not valid gzip"),
        (ONES, {"Accept": "application/x-npy, a/b/c"}, 422, "Accept"),
        (b"[[1]]", JSON, 422, "must be a JSON object"),
        (b'{"input": [1], "reps": [1]}', JSON, 422, "both the query and the body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_envelope(client, body, headers, status, cause):
    response = client.post("/v1/tile?reps=1,1", content=body, headers=NPY | headers)
    assert_refused(response, status, cause)


def test_an_ops_own_refusal_is_passed_on(client):
    response = client.post("/v1/tile", json={"input": [[1]], "reps": [2]})
    assert_refused(response, 422, "reps needs one integer for each axis of shape [1, 1]")


def test_nan_passes_as_npy_but_never_becomes_null(client):
    body = to_npy(np.array([np.nan]))
    assert post_npy(client, "tile", body, reps=1).content == body
    response = client.post("/v1/tile?reps=1", content=body, headers=NPY | {"Accept": "*/*"})
    assert_refused(response, 422, "NaN")
