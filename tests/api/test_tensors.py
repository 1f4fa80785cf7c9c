"""The server gives exactly what the library gives."""

import gzip
import json

import ml_dtypes
import numpy as np
import pytest

import pruner
from benchmarks.api_client import JSON, NPY, from_npy, to_npy
from pruner.api.json_format import DTYPES
from tests.api.servers import metric, post_npy

WINDOW = {"ksizes": [2, 2, 3], "strides": [1, 1, 2, 1, 1], "padding": "SAME", "rates": 2}
OPS = {
    "patches": (pruner.ops.extract_volume_patches, (1, 3, 4, 3, 2), WINDOW),
    "fold": (
        pruner.ops.fold_volume_patches,
        (1, 3, 2, 3, 24),
        {"output_shape": [1, 3, 4, 3, 2], **WINDOW, "reduce": "mean"},
    ),
    "tile": (pruner.ops.tile, (2, 3), {"reps": [2, 3]}),
    "expand-tensor": (pruner.ops.expand_tensor, (3,), {"block_dims": [2]}),
    "expand-size": (pruner.ops.expand_size, (2, 1), {"sizes": [-1, 3]}),
}
MASKS = [
    {"sparsity": 0.6},
    {"sparsity": "80%", "block": [4, 2], "pooling": "l2"},
    {"sparsity": 0.5, "block": "-1x1", "balanced": False},
    {"sparsity": 0.5, "block": [2, 2], "balanced": True, "layout": "ois"},
    {"threshold": 1.2, "block": [3, 3], "pooling": "max"},
    {"pattern": "2:4"},
]


def sample(shape, dtype="float32"):
    values = np.random.default_rng(0).standard_normal(shape)
    return (values if "float" in dtype else abs(values * 9).astype(int)).astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("options", MASKS, ids=str)
def test_masks_equal_the_librarys_before_and_after_a_graph_is_traced(client, options):
    for size in range(5, 17):
        weights = sample((3, size, 7))
        expected = pruner.compute_mask(weights, **options).numpy()

        reply = client.post("/v1/masks", json={"weights": weights.tolist(), **options}).json()
        assert reply["mask"] == expected.tolist()
        assert reply["shape"] == [3, size, 7]
        assert reply["sparsity"] == np.mean(~expected)

        response = post_npy(client, "masks", weights, **options)
        np.testing.assert_array_equal(from_npy(response.content), expected, strict=True)
        assert float(response.headers["X-Pruner-Sparsity"]) == reply["sparsity"]
        assert float(response.headers["X-Pruner-Threshold"]) == reply["threshold"]


def test_threshold_is_the_lowest_kept_score_and_sparsity_counts_weights(client):
    request = {"weights": [[1, 1, 1, 100, 1, 1]], "block": [1, 4]}
    assert client.post("/v1/masks", json={**request, "sparsity": 0.5}).json() == {
        "mask": [[True, True, True, True, False, False]],
        "threshold": 25.75,
        "sparsity": 2 / 6,
        "shape": [1, 6],
    }
    assert client.post("/v1/masks", json={**request, "sparsity": 1}).json()["threshold"] is None
    assert "X-Pruner-Threshold" not in post_npy(client, "masks", sample((2, 2)), sparsity=1).headers


@pytest.mark.slow
@pytest.mark.parametrize("route", OPS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_ops_equal_the_librarys(client, route, dtype):
    op, shape, options = OPS[route]
    x = sample(shape, dtype)
    response = post_npy(client, route, x, **options)
    if (route, dtype) == ("fold", "bool"):
        assert response.status_code == 422
        return
    expected = op(x, **options).numpy()
    received = from_npy(response.content)
    assert (received.shape, received.tobytes()) == (expected.shape, expected.tobytes())

    takes = "patches" if route == "fold" else "input"
    reply = client.post(f"/v1/{route}", json={takes: x.tolist(), "dtype": dtype, **options}).json()
    gives = "patches" if route == "patches" else "output"
    np.testing.assert_array_equal(np.array(reply[gives], dtype), expected, strict=True)
    assert reply["shape"] == list(expected.shape)


@pytest.mark.parametrize(
    ("x", "reps", "expected"),
    [(1.5, [], 1.5), ([], [3], []), ([[1], [2]], [1, 0], [[], []]), ([[1], [2]], [0, 2], [])],
)
def test_scalars_and_empty_tensors(client, x, reps, expected):
    request = {"input": x, "reps": reps}
    assert client.post("/v1/tile", json=request).json()["output"] == expected
    response = client.post("/v1/tile", json=request, headers={"Accept": NPY["Accept"]})
    assert from_npy(response.content).tolist() == expected


@pytest.mark.parametrize(
    "stored",
    [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype(ml_dtypes.bfloat16)],
    ids=["fortran", "big-endian", "bfloat16"],
)
def test_every_way_to_store_a_npy_gives_the_same_mask(client, stored):
    weights = np.arange(12, dtype=np.float32).reshape(3, 4)
    response = post_npy(client, "masks", stored(weights), sparsity=0.5)
    np.testing.assert_array_equal(from_npy(response.content), weights >= 6)


@pytest.mark.parametrize("compress", [False, True])
def test_a_body_in_small_chunks(client, compress):
    x = sample((4, 5))
    body = gzip.compress(to_npy(x)) if compress else to_npy(x)
    chunks = (body[start : start + 5] for start in range(0, len(body), 5))
    headers = {**NPY, "Content-Encoding": "gzip" if compress else "identity"}
    response = client.post("/v1/tile?reps=1,2", content=chunks, headers=headers)
    np.testing.assert_array_equal(from_npy(response.content), np.tile(x, (1, 2)))


def test_gzip_that_inflates_to_many_pieces(client):
    x = np.zeros(3 << 20, np.uint8)
    headers = {**NPY, "Content-Encoding": "gzip"}
    response = client.post("/v1/tile?reps=1", content=gzip.compress(to_npy(x)), headers=headers)
    assert response.content == to_npy(x)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(client, encoding):
    body = json.dumps({"input": [1], "reps": [2]}).encode(encoding)
    assert client.post("/v1/tile", content=body, headers=JSON).json()["output"] == [1, 1]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "application/json"),
        ("application/x-npy, */*;q=0.1", "application/x-npy"),
        ("application/x-npy;q=0.5, application/json", "application/json"),
    ],
)
def test_accept_chooses_the_reply(client, accept, expected):
    response = client.post("/v1/tile?reps=2", json={"input": [1]}, headers={"Accept": accept})
    assert response.headers["Content-Type"] == expected


@pytest.mark.slow
def test_a_256_mib_tensor_passes_and_only_large_tensors_are_compiled(client):
    before = metric(client, "pruner_xla_compilations")
    post_npy(client, "masks", sample((37, 41)), sparsity=0.5, block="4x4").raise_for_status()
    assert metric(client, "pruner_xla_compilations") == before

    weights = np.ones((8192, 8192), np.float32)
    weights[:, 4096:] = 2
    mask = from_npy(post_npy(client, "masks", weights, sparsity=0.5, block="4x4").content)
    assert np.array_equal(mask, weights == 2)
    assert metric(client, "pruner_xla_compilations") > before
