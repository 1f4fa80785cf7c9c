"""Padding must not count in the statistics of calibration."""

from contextlib import closing

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pruner import Recipe, compare, prune_checkpoint, prune_model
from pruner.data.disk_list import DiskList
from pruner.models.keras.model import KerasModel
from pruner.models.saved_model.model import SavedModel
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
    return rows_seen(model, kernels, inputs)


def rows_seen(model, kernels, inputs):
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


class Block(keras.Layer):
    """It is given its mask as KerasHub's transformer layers are."""

    def __init__(self):
        super().__init__()
        self.supports_masking, self.dense = True, layers.Dense(8)

    def call(self, x, padding_mask=None):
        return x + self.dense(x)


def test_a_mask_that_is_an_input_of_the_model_counts():
    x, mask = keras.Input((6, 8)), keras.Input((6,), dtype="int32")
    model = keras.Model([x, mask], Block()(x, padding_mask=mask)[:, 0])
    counts = row_counts(model, [np.ones((48, 6, 8), "float32"), np.sign(TOKENS)])
    assert list(counts.values()) == [np.count_nonzero(TOKENS)]


@pytest.mark.slow
def test_recovery_does_not_train_on_the_outputs_of_padding():
    model = padded_model(layers.Dense(8, "tanh"), layers.Dense(8, "tanh"), layers.Dense(4))
    dense, results = model.get_weights(), []
    recipe = Recipe(sparsity=0.5, method="wanda", recover={"epochs": 2})
    for padding in 0, 20:
        model.set_weights(dense)
        samples = np.pad(TOKENS, [(0, 0), (0, padding)])
        report = prune_model(model, recipe, samples)
        assert "Recovery took" in report.remarks[-1]
        results.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.testing.assert_allclose(*results, atol=1e-3)


def exported(model, folder):
    model.export(folder, verbose=False)
    return SavedModel(folder)


@pytest.mark.slow
def test_a_saved_model_follows_each_mask_as_far_as_it_holds(tmp_path):
    tokens = keras.Input((6,), dtype="int32", name="tokens")
    memory, series = keras.Input((6, 8), name="memory"), keras.Input((6, 8), name="series")
    # Each use has its own embedding, because attention takes the mask off its inputs.
    x, keys, pooled, embedded = (layers.Embedding(30, 8, mask_zero=True)(tokens) for _ in range(4))
    x = layers.Dense(8, name="first")(x)
    attended = layers.MultiHeadAttention(2, 4, name="self")(x, x)
    outputs = [
        layers.MultiHeadAttention(2, 4, name="cross")(memory, keys),
        attended,
        layers.Conv1D(8, 3, padding="same", name="conv")(layers.Dense(8, name="late")(embedded)),
        layers.Dense(2, name="pooled")(layers.GlobalAveragePooling1D()(pooled)),
        layers.Dense(2, name="steps")(layers.Masking(-1)(series)),
    ]
    model = keras.Model({"tokens": tokens, "memory": memory, "series": series}, outputs)
    values = RANDOM.normal(size=(48, 6, 8)).astype("float32")
    padded = np.where(TOKENS[::-1, :, None], values, -1)
    inputs = {"tokens": TOKENS, "memory": values, "series": padded}
    real, every = np.count_nonzero(TOKENS), TOKENS.size
    expected = {
        **dict.fromkeys(["first", "self/query", "self/attention_output", "cross/key"], real),
        **dict.fromkeys(["cross/query", "cross/attention_output", "conv", "late"], every),
        "pooled": len(TOKENS),
        "steps": real,
    }
    expected = {f"{name}/kernel": count for name, count in expected.items()}

    assert rows_seen(exported(model, tmp_path / "saved"), expected, inputs) == expected


@pytest.mark.slow
def test_more_padding_changes_neither_a_saved_model_nor_its_figure(tmp_path):
    dense = tmp_path / "dense"
    exported(padded_model(layers.Dense(8, "tanh"), layers.Dense(8)), dense)
    outputs, errors = [], []
    for padding in 0, 20:
        samples, pruned = np.pad(TOKENS, [(0, 0), (0, padding)]), tmp_path / f"pruned{padding}"
        np.savez(tmp_path / "samples.npz", samples)
        calibration = {"data": tmp_path / "samples.npz"}
        prune_checkpoint(
            dense, pruned, Recipe(sparsity=0.5, method="wanda", calibration=calibration)
        )
        loaded = tf.saved_model.load(pruned)
        outputs.append(loaded.serve(TOKENS.astype("int32")))
        errors.append(compare(dense, pruned, tmp_path / "samples.npz", metric="error").pruned)
    np.testing.assert_allclose(*outputs, atol=1e-6)
    assert errors[0] == pytest.approx(errors[1], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.TimeDistributed(layers.Dense(8)),
        lambda: layers.LSTM(8, return_sequences=True),
    ],
)
def test_a_tagger_ignores_its_padding_even_where_keras_discards_the_mask(make):
    dense, other = (padded_model(make(), layers.Dense(5, "softmax")) for _ in range(2))
    is_equal = np.argmax(dense(TOKENS), -1) == np.argmax(other(TOKENS), -1)

    assert compare(dense, other, TOKENS).pruned == pytest.approx(is_equal[TOKENS > 0].mean())
    assert set(row_counts(dense, TOKENS).values()) == {np.count_nonzero(TOKENS)}


def test_padding_that_the_output_depends_on_counts():
    embedding = layers.Embedding(30, 8, mask_zero=True)
    between = [layers.Dense(8, name="tokens"), layers.Flatten(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), embedding, *between])
    assert row_counts(model, TOKENS)["tokens/kernel"] == TOKENS.size


def with_mask_input(name):
    tokens, mask = (keras.Input((6,), dtype="int32", name=each) for each in ("tokens", name))
    x = layers.Embedding(30, 8)(tokens)
    x = layers.MultiHeadAttention(2, 4, name="self")(x, x, attention_mask=mask[:, None])
    return keras.Model({"tokens": tokens, name: mask}, layers.Dense(5, "softmax", name="tags")(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_mask", "input_mask", "padding_mask"])
def test_an_input_that_is_named_as_a_mask_marks_the_padding(name, tmp_path):
    dense, other = with_mask_input(name), with_mask_input(name)
    inputs, kernels = {"tokens": TOKENS, name: np.sign(TOKENS)}, ["self/key/kernel", "tags/kernel"]
    is_equal = np.argmax(dense(inputs), -1) == np.argmax(other(inputs), -1)

    assert compare(dense, other, inputs).pruned == pytest.approx(is_equal[TOKENS > 0].mean())
    for model in KerasModel(dense), exported(dense, tmp_path / "saved"):
        assert set(rows_seen(model, kernels, inputs).values()) == {np.count_nonzero(TOKENS)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "padding", "real"),
    [("padding_mask", 1, 0), ("input_mask", 1, 0), ("attention_mask", -10_000, 0)],
)
def test_a_mask_of_another_convention_is_not_followed(name, padding, real):
    dense, other = with_mask_input(name), with_mask_input(name)
    inputs = {"tokens": TOKENS, name: np.where(TOKENS, real, padding)}
    is_equal = np.argmax(dense(inputs), -1) == np.argmax(other(inputs), -1)

    assert compare(dense, other, inputs).pruned == pytest.approx(is_equal.mean())
    assert row_counts(dense, inputs)["tags/kernel"] == TOKENS.size


def test_a_mask_of_observed_measurements_marks_no_padding():
    series, mask = keras.Input((6, 8), name="series"), keras.Input((6,), name="input_mask")
    model = keras.Model([series, mask], layers.Dense(8)(series) * (1 - mask[..., None]))
    counts = row_counts(model, [np.ones((48, 6, 8), "float32"), np.sign(TOKENS).astype("float32")])
    assert list(counts.values()) == [TOKENS.size]


@pytest.mark.slow
def test_each_output_has_its_own_padding():
    def three_heads():
        tokens = keras.Input((6,), dtype="int32")
        x = layers.Embedding(30, 8, mask_zero=True)(tokens)
        # The pooled output has as many classes as there are tokens.
        pooled = layers.Dense(6, "sigmoid")(layers.GlobalAveragePooling1D()(x))
        squeezed = layers.Reshape([6])(layers.Dense(1, "sigmoid")(x))
        return keras.Model(tokens, [pooled, squeezed, layers.Dense(2, "sigmoid")(x)])

    dense, other = three_heads(), three_heads()
    pooled, *by_token = (
        (np.asarray(old) > 0.5) != (np.asarray(new) > 0.5)
        for old, new in zip(dense(TOKENS), other(TOKENS), strict=True)
    )

    found = compare(dense, other, TOKENS)

    drops = [found.drop, *(each.drop for each in found.further_drops if each.is_other_output)]
    assert drops == pytest.approx([pooled.mean(), *(y[TOKENS > 0].mean() for y in by_token)])
