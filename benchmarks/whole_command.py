"""The command's time as a user feels it: whole processes, with their start-up and their exit.

GPT-2 is timed beside a torch.ao script, and a bfloat16 file beside a bare `import tensorflow`.
"""

import argparse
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
    ours, theirs = median_seconds({"ours": own, "theirs": peer}, rounds=3).values()
    return name, f"{ours:.2f}", peer_name, f"{theirs:.2f}", f"{ours / theirs:.2f}"


def gpt2_row(folder):
    gpt2 = locate("hf://openai-community/gpt2") / "model.safetensors"
    script = process(sys.executable, "-m", "benchmarks.torch_ao", gpt2, folder / "peer.safetensors")
    return row("GPT-2", gpt2, {}, "A torch.ao script", script, folder)


def rows(folder, with_gpt2):
    if with_gpt2:
        yield gpt2_row(folder)
    sample = write_sample(folder / "random.safetensors", 0.3, dtype="bfloat16")
    bare = process(sys.executable, "-c", "import tensorflow")
    for block in ("4x4", "4x1", "1x1"):
        name, recipe = (
            f"300 MB of bfloat16, global, {block}",
            {"allocation": "global", "block": block},
        )
        yield row(name, sample, recipe, "`import tensorflow`", bare, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-gpt2", action="store_true", help="time only the bfloat16 file")
    with_gpt2 = not parser.parse_args().no_gpt2
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["Input", "Seconds", "Peer", "Its seconds", "Ratio"], rows(Path(folder), with_gpt2)
        )


if __name__ == "__main__":
    main()
