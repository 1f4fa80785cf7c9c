"""What probes, browsers and HTTP libraries send."""

import gzip
import json
import urllib.error
import urllib.request

import numpy as np
import pytest

from benchmarks.api_client import NPY, to_npy
from tests.api.servers import serving_in_thread

BODY = to_npy(np.arange(5000, dtype=np.float32))


@pytest.mark.parametrize("path", ["/", "/healthz", "/metrics"])
def test_probes_may_use_head(strict, path):
    response = strict.head(path)
    assert (response.status_code, response.content) == (200, b"")


def test_the_root_leads_to_the_other_pages(strict):
    links = strict.get("/").json()
    assert all(strict.get(links[name]).is_success for name in ("docs", "openapi", "health"))


@pytest.mark.parametrize("encoding", ["gzip", "X-Gzip", "identity, gzip"])
@pytest.mark.parametrize(
    "pieces",
    [
        [gzip.compress(BODY[:100]) + gzip.compress(BODY[100:]) + gzip.compress(b"")],
        [gzip.compress(BODY[:100]), gzip.compress(BODY[100:])],
        [gzip.compress(BODY), bytes(512)],
    ],
    ids=["members", "a member a chunk", "padded"],
)
def test_a_body_is_what_gzip_reads(strict, encoding, pieces):
    headers = {**NPY, "Content-Encoding": encoding}
    response = strict.post("/v1/tile?reps=1", content=iter(pieces), headers=headers)
    assert response.content == gzip.decompress(b"".join(pieces))


def test_a_member_may_inflate_to_many_chunks(client):
    body = to_npy(np.zeros(1 << 20, np.float32))
    content = gzip.compress(body[: 1 << 21]) + gzip.compress(body[1 << 21 :])
    headers = {**NPY, "Content-Encoding": "gzip"}
    assert client.post("/v1/tile?reps=1", content=content, headers=headers).content == body


@pytest.fixture(scope="module")
def guarded():
    with serving_in_thread(max_body="64KiB", api_token="secret") as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "status"),
    [({}, 413), ({"Authorization": "wrong"}, 401), ({"Content-Type": "text/plain"}, 415)],
)
@pytest.mark.parametrize("chunked", [False, True])
def test_urllib_sees_the_refusal_of_a_long_body(guarded, changes, status, chunked):
    body, headers = bytes(32 << 20), {**NPY, "Authorization": "Bearer secret", **changes}
    url = str(guarded.base_url.join("/v1/tile?reps=1"))
    request = urllib.request.Request(url, iter([BODY, body]) if chunked else body, headers)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert refusal.value.code == status
    assert json.load(refusal.value)["detail"]
