"""Small checkpoints written by the safetensors library."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INDEX = "model.safetensors.index.json"


def sample_tensors(dtype=np.float32):
    random = np.random.default_rng(0)
    shapes = {
        "embed_tokens.weight": (20, 16),
        "conv.weight": (8, 6, 3, 3),
        "fc1.weight": (30, 16),
        "fc1.bias": (30,),
        "fc2.weight": (10, 30),
        "nothing": (0, 3),
    }
    tensors = {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    return tensors | {"bn.num_batches_tracked": np.array(7)}


def save_shards(folder, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        held = {name: values for name, values in tensors.items() if weight_map[name] == shard}
        save_file(held, folder / shard, metadata={"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {"total": 1}, "weight_map": weight_map}))
    return folder / INDEX


def as_bits(tensors):
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()}


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
