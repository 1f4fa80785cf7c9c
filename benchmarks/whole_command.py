"""The command's time as a user feels it: whole processes, with their start-up and their exit.

GPT-2 is timed beside a torch.ao script, and a bfloat16 file beside a bare `import tensorflow`.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.checkpoint import BLOCK, SPARSITY, write_sample
from benchmarks.timing import median_seconds, print_table
from pruner.formats import locate

PRUNER = Path(sys.executable).with_name("pruner")
# As the command sets them, so that the bare import is as quick as it can be.
ENVIRONMENT = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}


def process(*command):
    return partial(subprocess.run, command, check=True, capture_output=True, env=ENVIRONMENT)


def row(name, source, recipe, peer_name, peer, folder):
    file, output = folder / "recipe.yaml", folder / "pruned.safetensors"
    file.write_text(json.dumps({"sparsity": SPARSITY, "block": BLOCK, **recipe}))
    own = process(PRUNER, "prune", file, "--input", source, "--output", output, "--force")
    ours, theirs = median_seconds({"ours": own, "theirs": peer}, rounds=5).values()
    return name, f"{ours:.2f}", peer_name, f"{theirs:.2f}", f"{ours / theirs:.2f}"


def rows(folder):
    gpt2 = locate("hf://openai-community/gpt2") / "model.safetensors"
    script = process(sys.executable, "-m", "benchmarks.torch_ao", gpt2, folder / "peer.safetensors")
    yield row("GPT-2", gpt2, {}, "A torch.ao script", script, folder)
    sample = write_sample(folder / "random.safetensors", 0.3, dtype="bfloat16")
    bare = process(sys.executable, "-c", "import tensorflow")
    name = "300 MB of bfloat16, `allocation: global`"
    yield row(name, sample, {"allocation": "global"}, "`import tensorflow`", bare, folder)


def main():
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Input", "Seconds", "Peer", "Its seconds", "Ratio"], rows(Path(folder)))


if __name__ == "__main__":
    main()
