"""A checkpoint of four shards, and what a run on it leaves."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.pruner.formats.safetensors.samples import INDEX

SHARDS = 4


def tied_tensors():
    """Few distinct scores and edge blocks, with names whose order is not that of the shards."""
    random = np.random.default_rng(0)
    tensors = {
        f"fc{n * 5 % 8}.weight": random.integers(1, 4, (16 + n, 24)).astype(np.float32)
        for n in range(8)
    }
    return tensors | {"fc0.bias": np.ones(16, np.float32)}


def save_model(folder, tensors):
    folder.mkdir(exist_ok=True)
    weight_map = {name: f"part-{at % SHARDS}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({n: a for n, a in tensors.items() if weight_map[n] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return folder


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
