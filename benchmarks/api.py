"""What HTTP adds to a mask, for a 64 MiB `.npy` and for small JSON.

python -m benchmarks.api
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

import pruner
from benchmarks.api_client import JSON, NPY, connect, post, serving, to_npy
from benchmarks.timing import median_seconds, print_table

REQUESTS = 200
rng = np.random.default_rng(0)


def send(port: int, path: str, body: bytes, headers: dict[str, str], times: int = 1) -> None:
    with closing(connect(port)) as connection:
        for _ in range(times):
            response, content = post(connection, path, body, headers)
            assert response.status in (200, 204), content


def large_masks(port: int, bare_port: int) -> None:
    weights = rng.standard_normal((4096, 4096), np.float32)
    body, rows = to_npy(weights), []
    for block in ("4x4", "1x1"):
        contenders = {
            "request": partial(send, port, f"/v1/masks?sparsity=0.8&block={block}", body, NPY),
            "library": partial(pruner.compute_mask, weights, sparsity=0.8, block=block),
            "echo": partial(send, bare_port, "/echo", body, NPY),
        }
        request, library, echo = times = list(median_seconds(contenders, rounds=5).values())
        rows.append(
            [block, *(f"{1000 * t:.0f}" for t in times), f"{request / (library + echo):.2f}"]
        )
    print_table(["Block", "Request, ms", "Library, ms", "Echo, ms", "Request / sum"], rows)


def small_masks(port: int, bare_port: int) -> None:
    def rush(port: int, path: str, body: bytes, clients: int) -> None:
        with ThreadPoolExecutor(clients) as pool:
            share = REQUESTS // clients
            list(pool.map(lambda _: send(port, path, body, JSON, share), range(clients)))

    rows = []
    for side, clients in ((8, 1), (8, 8), (32, 1), (32, 8)):
        weights = rng.standard_normal((side, side)).tolist()
        body = json.dumps({"weights": weights, "sparsity": 0.8, "block": [4, 4]}).encode()
        contenders = {
            "masks": partial(rush, port, "/v1/masks", body, clients),
            "same server": partial(rush, port, "/validate", body, clients),
            "bare": partial(rush, bare_port, "/validate", body, clients),
        }
        masks, *peers = (REQUESTS / t for t in median_seconds(contenders, rounds=5).values())
        ratios = (f"{peer:.0f} ({masks / peer:.2f})" for peer in peers)
        rows.append([f"{side}×{side}", clients, f"{masks:.0f}", *ratios])
    peers = "Validation only, same server (ratio)", "Validation only, bare FastAPI (ratio)"
    print_table(["Weights", "Clients", "Masks per second", *peers], rows)


def main() -> None:
    module = "benchmarks.api_baseline"
    with serving(module) as bare, serving(module, "--in-server") as server:
        small_masks(server.port, bare.port)
        large_masks(server.port, bare.port)


if __name__ == "__main__":
    main()
