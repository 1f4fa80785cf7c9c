import gzip
import re

import keras
import numpy as np
import pytest

from examples import block_sparse_transformer
from pruner.inference.block_sparse import gain

pytestmark = pytest.mark.slow


def write_noisy_patterns(folder):
    """Write ten classes in the files of Fashion-MNIST. Each is a fixed pattern with noise."""
    generator = np.random.default_rng(0)
    patterns = generator.integers(0, 2, (10, 784)) * 200
    for split in ("train", "t10k"):
        labels = generator.integers(0, 10, 256, np.uint8)
        images = (patterns[labels] + generator.integers(0, 50, (256, 784))).astype(np.uint8)
        for kind, header, values in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + values.tobytes())
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(content)


def test_a_small_transformer_is_trained_converted_and_timed(tmp_path, monkeypatch, capsys):
    # So small a layer gains nothing, and no test may depend on the clock.
    monkeypatch.setattr(gain, "time_layers", lambda *_: gain.Timing(dense=(2, 2), sparse=(1, 1)))
    write_noisy_patterns(tmp_path)
    out = tmp_path / "fast.keras"
    sizes = ["--width=32", "--block=4", "--steps=50", "--batches=2"]
    block_sparse_transformer.main([f"--data={tmp_path}", f"--out={out}", *sizes])

    printed = capsys.readouterr().out
    assert "6 of 8 layers were converted" in printed
    (dense_weights, dense_score), (weights, score) = (
        (int(count.replace(",", "")), float(percent))
        for count, percent in re.findall(r"\| ([\d,]+) \| ([\d.]+)% \| [\d.]+ ms", printed)
    )
    assert min(dense_score, score) > 90
    assert keras.saving.load_model(out).count_params() == weights < dense_weights - 5_000
