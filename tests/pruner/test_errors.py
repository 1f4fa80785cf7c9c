import numpy as np
import pytest
import tensorflow as tf
import torch

from pruner.cli import main


@pytest.mark.parametrize(
    "allocate",
    [np.empty, torch.empty, lambda size: tf.zeros([size])],
    ids=["numpy", "torch", "tensorflow"],
)
def test_running_out_of_memory_is_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr("pruner.formats.open_checkpoint", lambda _: allocate(2**57))
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", "model.safetensors"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ran out of memory")
