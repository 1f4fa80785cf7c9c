"""The server's memory over many shapes, and its answers under sixteen clients.

python -m benchmarks.api_load [--requests 2000] [--seconds 60]
"""

import argparse
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np
import psutil

import pruner
from benchmarks.api_client import JSON, NPY, SERVE, connect, from_npy, post, serving, to_npy
from benchmarks.timing import print_table

CLIENTS = 16
rng = np.random.default_rng(0)
ORACLES = {
    "masks": lambda x, **options: pruner.compute_mask(x, **options),
    "patches": lambda x, **options: pruner.ops.extract_volume_patches(x, **options),
    "tile": lambda x, reps: np.tile(x, reps),
}


class Case(NamedTuple):
    route: str
    x: np.ndarray
    options: dict[str, Any]

    def as_npy(self) -> tuple[str, bytes, dict[str, str]]:
        return f"/v1/{self.route}?{urlencode(self.options, doseq=True)}", to_npy(self.x), NPY

    def as_json(self) -> tuple[str, bytes, dict[str, str]]:
        document = {"weights" if self.route == "masks" else "input": self.x.tolist()}
        body = json.dumps(document | self.options).encode()
        return f"/v1/{self.route}", body, NPY | JSON


def case(index: int) -> Case:
    """A request whose shape no other index has. One in four is large enough to be compiled."""
    turn, kind = divmod(index, 4)
    a, b = (2 + n for n in divmod(turn, 25))
    mask = {"sparsity": 0.8, "block": rng.choice([1, 2, 4, 16], 2).tolist()}
    route, shape, options = (
        ("masks", (512 + a, 512 + b), mask),
        ("masks", (a, b), mask),
        ("patches", (1, a, b, 4, 2), {"ksizes": 2, "strides": 1, "padding": "SAME"}),
        ("tile", (a, b, 2), {"reps": rng.integers(1, 9, 3).tolist()}),
    )[kind]
    return Case(route, rng.standard_normal(shape, np.float32), options)


def memory_over_shapes(requests: int) -> None:
    rows = []
    with serving(*SERVE) as server:
        process = psutil.Process(server.process.pid)
        for done in range(1, requests + 1):
            with closing(connect(server.port)) as connection:
                response, content = post(connection, *case(done).as_npy())
            assert response.status == 200, content
            if done == 1 or done % (requests // 8) == 0:
                rows.append([done, process.memory_info().rss >> 20])
    done, resident = zip(*rows, strict=True)
    print_table(["Requests", *map(str, done)], [["Resident, MiB", *resident]])


def answers_under_load(seconds: float) -> None:
    known = [
        (encode(), np.asarray(ORACLES[c.route](c.x, **c.options)))
        for c in map(case, range(200, 240))
        for encode in ((c.as_npy, c.as_json) if c.x.size < 10_000 else (c.as_npy,))
    ]

    def client(port: int, seed: int) -> Counter[str]:
        outcomes, choices = Counter[str](), np.random.default_rng(seed)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            request, expected = known[choices.integers(len(known))]
            with closing(connect(port)) as connection:
                response, content = post(connection, *request)
            if response.status == 200:
                outcomes["Right" if np.array_equal(from_npy(content), expected) else "Wrong"] += 1
            elif response.status == 503 and response.getheader("Retry-After"):
                outcomes["503"] += 1
                time.sleep(0.05)
            else:
                outcomes["Other"] += 1
        return outcomes

    columns, rows = ["Right", "Wrong", "503", "Other"], []
    for most in (16, 4):
        with (
            serving(*SERVE, f"--max-requests={most}") as server,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            total = sum(pool.map(client, [server.port] * CLIENTS, range(CLIENTS)), Counter())
        rows.append([most, *(total[column] for column in columns)])
    print_table(["`--max-requests`", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    memory_over_shapes(arguments.requests)
    answers_under_load(arguments.seconds)


if __name__ == "__main__":
    main()
