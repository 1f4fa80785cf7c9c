"""How calibrating a Hugging Face model grows in time with its depth, and in memory with its data.

The models are BERT encoders with random weights.
"""

import tempfile
from pathlib import Path

import numpy as np
import transformers

from benchmarks import command
from benchmarks.timing import print_table, seconds
from pruner import Recipe, prune_checkpoint

TOKENS, VOCABULARY = 128, 1000


def recipe(folder, width, depth, samples):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
    )
    model = transformers.BertModel(config, add_pooling_layer=False)
    model.save_pretrained(folder / "model")
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(samples, TOKENS))
    np.savez(folder / "ids.npz", input_ids=ids)
    settings = {"sparsity": 0.5, "block": "4x4", "calibration": {"data": folder / "ids.npz"}}
    return {"input": folder / "model", **settings}, 4 * model.num_parameters() >> 20


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, output = Path(name), Path(name, "out")

        def time_row(depth):
            own = Recipe(**recipe(folder, 256, depth, 64)[0])
            taken = seconds(lambda: prune_checkpoint(own.input, output, own, force=True))
            return depth, f"{taken:.1f}"

        def memory_row(width, depth, samples):
            own, size = recipe(folder, width, depth, samples)
            return width, depth, samples, size, command.prune(own, output).peak_mib

        # First, because a child's peak memory is never below that of this process.
        cases = [(16, 1, 32), (512, 1, 32), (512, 1, 320), (512, 16, 32)]
        header = ["Width", "Depth", "Samples", "Model, MiB", "Peak, MiB"]
        print_table(header, (memory_row(*case) for case in cases))
        time_row(1)  # Pays for the imports and the compilations.
        print_table(["Depth", "Seconds, without start-up"], map(time_row, (2, 20)))


if __name__ == "__main__":
    main()
