"""Padding must not count in the statistics of calibration."""

from contextlib import closing

import keras
import numpy as np
import pytest
from keras import layers

from pruner import Recipe, prune_model
from pruner.data.disk_list import DiskList
from pruner.models.keras.model import KerasModel
from tests.pruner.models.keras.depth.networks import Encoder

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(1, 30, (48, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (48, 1)))


def padded_model(*between):
    embedding = layers.Embedding(30, 8, mask_zero=True)
    return keras.Sequential([keras.Input((None,), dtype="int32"), embedding, *between])


def row_counts(model, inputs):
    """Return the number of rows that each kernel's statistics are taken from."""
    model = KerasModel(model)
    kernels = [name for name, weight in model.weights.items() if weight.info.role == "kernel"]
    with closing(DiskList()) as batches:
        batches.append(inputs)
        with closing(model.sequential_pass(kernels, batches)) as run:
            seen = {ops: dense for ops in run.order for dense, _ in list(run.observe(ops))}
    return {op.kernel: op.form.rows(x.inputs[0]).shape[1] for ops, x in seen.items() for op in ops}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (lambda: [layers.Dense(8), Encoder(), layers.Bidirectional(layers.GRU(4))], 9),
        (lambda: [layers.TimeDistributed(layers.Dense(8))], 1),
    ],
)
def test_every_kind_of_layer_sees_only_the_real_tokens(make, kernels):
    counts = row_counts(padded_model(*make()), TOKENS)
    assert list(counts.values()) == [np.count_nonzero(TOKENS)] * kernels


def test_keys_do_not_take_the_mask_of_the_queries_and_a_convolution_reads_padding():
    tokens, memory = keras.Input((6,), dtype="int32"), keras.Input((6, 8))
    x = layers.Embedding(30, 8, mask_zero=True)(tokens)
    x = layers.MultiHeadAttention(2, 4, name="cross")(x, memory)
    model = keras.Model([tokens, memory], layers.Conv1D(2, 3, padding="same", name="conv")(x))
    counts = row_counts(model, [TOKENS, np.ones((48, 6, 8), "float32")])
    assert counts["cross/query/kernel"] == np.count_nonzero(TOKENS)
    assert counts["cross/key/kernel"] == counts["conv/kernel"] == TOKENS.size


@pytest.mark.slow
def test_more_padding_does_not_change_the_result():
    model = padded_model(layers.Dense(8, "tanh"), layers.Dense(8), layers.GlobalAveragePooling1D())
    dense, results = model.get_weights(), []
    for padding in 0, 20:
        model.set_weights(dense)
        prune_model(model, Recipe(sparsity=0.5), np.pad(TOKENS, [(0, 0), (0, padding)]))
        results.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.testing.assert_allclose(*results, atol=1e-4)
