"""What each kind of export does in older runtimes, with their default settings.

Each FOLDER holds one release: `pip install --no-deps --target FOLDER ai-edge-litert==VERSION`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from importlib.metadata import distributions, version
from pathlib import Path

import keras
import numpy as np

import pruner
from benchmarks.timing import print_table

EXPORTS = {  # the block, and the options
    "float32, sparse": ((4, 1), {}),
    "float32, expanded on loading": ((1, 4), {}),
    "`--int8`": ((16, 1), {"int8": True}),
    "`--sparse-int8`": ((16, 1), {"sparse_int8": True}),
    "`--full-integer`": ((16, 1), {"full_integer": True}),
}
LITERT = "from ai_edge_litert.interpreter import Interpreter"
TENSORFLOW = "import tensorflow as tf; Interpreter = tf.lite.Interpreter"
RUN = """
import sys
import numpy as np

data = np.load(sys.argv[1] + ".npz")
try:
    signature = Interpreter(sys.argv[1]).get_signature_runner()
except ValueError:
    sys.exit(print("refuses to load"))
x = data["x"]
scale, zero = signature.get_input_details()["x"]["quantization"]
y = signature(x=np.round(x / scale + zero).astype(np.int8) if scale else x)["output_0"]
scale, zero = signature.get_output_details()["output_0"]["quantization"]
y = (y.astype(float) - zero) * scale if scale else y
print(f"{np.linalg.norm(y - data['y']) / np.linalg.norm(data['y']):.1e}")
"""


def export(file, block, options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(1024, "relu"), keras.layers.Dense(256)]
    model = keras.Sequential([keras.Input((1024,), name="x"), *layers])
    pruner.prune_model(model, pruner.Recipe(sparsity=0.9, block=block))
    x = np.random.default_rng(0).random((64, 1024), np.float32)
    pruner.export_litert(model, file, samples=x, force=True, **options)
    np.savez(f"{file}.npz", x=x[:1], y=model(x[:1]))


def outcome(file, imports, folder=""):
    """In a process of its own, since a runtime may crash, and two releases cannot share one."""
    command = [sys.executable, "-c", imports + RUN, file]
    environment = {**os.environ, "PYTHONPATH": folder}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    return result.stdout.strip() or f"fails with status {result.returncode}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", metavar="FOLDER")
    runtimes = {}
    for folder in parser.parse_args().folders:
        (release,) = distributions(name="ai-edge-litert", path=[folder])
        runtimes[f"LiteRT {release.version}"] = (LITERT, folder)
    runtimes[f"LiteRT {version('ai-edge-litert')}"] = (LITERT,)
    runtimes[f"`tf.lite` {version('tensorflow')}"] = (TENSORFLOW,)
    warnings.simplefilter("ignore", pruner.PruningWarning)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.tflite")
        for name, (block, options) in EXPORTS.items():
            export(file, block, options)
            rows.append([name, *(outcome(file, *runtime) for runtime in runtimes.values())])
    print_table(["Export", *runtimes], rows)


if __name__ == "__main__":
    main()
