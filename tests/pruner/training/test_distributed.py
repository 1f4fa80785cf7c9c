import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def run_workers(environments, tmp_path, root):
    """Return each way of training with its [kernels or masks, replicas, weights]."""
    paths = [tmp_path / f"{index}.npz" for index in range(len(environments))]
    with ExitStack() as stack:
        workers = []
        for path, extra in zip(paths, environments, strict=True):
            command = [sys.executable, "-m", "tests.pruner.training.distributed_worker", path]
            worker = stack.enter_context(
                subprocess.Popen(command, cwd=root, env=os.environ | extra)
            )
            stack.callback(worker.kill)
            workers.append(worker)
        assert [worker.wait(timeout=600) for worker in workers] == [0] * len(workers)
    saved = [dict(np.load(path)) for path in paths]
    return {way: np.concatenate([one[way] for one in saved], axis=1) for way in saved[0]}


def assert_replicas_agree(results):
    for kernels, masks in results.values():
        assert len(masks) == 2
        np.testing.assert_array_equal(masks[0], masks[1])
        np.testing.assert_array_equal(kernels[0], kernels[1])
        np.testing.assert_array_equal(kernels != 0, masks)
        assert masks.mean() == 0.25
    np.testing.assert_array_equal(results["inside"], results["outside"])


def test_two_devices(tmp_path, pytestconfig):
    results = run_workers([{}], tmp_path, pytestconfig.rootpath)
    assert list(results) == ["fit", "inside", "outside"]
    assert_replicas_agree(results)


def test_two_worker_processes(tmp_path, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]}
    environments = [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
        for index in (0, 1)
    ]
    assert_replicas_agree(run_workers(environments, tmp_path, pytestconfig.rootpath))
