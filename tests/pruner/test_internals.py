"""Fails if a private TensorFlow or Keras name moves, or if one is used outside `_internals`."""

import re
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from pruner import _internals

ROOT = Path(__file__).parents[2]


def test_private_names_are_used_nowhere_else():
    private = re.compile(r"tensorflow\.python|keras\.src|(?<!self)(?<!cls)\._[a-z]\w*")
    allowed = re.compile(r"^\s*from pruner|\._(replace|asdict|fields)\b")
    found = [
        f"{path.name}: {line.strip()}"
        for package in ("pruner", "ops", "api")
        for path in (ROOT / package).rglob("*.py")
        if path.name != "_internals.py"
        for line in path.read_text().splitlines()
        if private.search(line) and not allowed.search(line)
    ]
    assert found == []


def test_optimizer_state():
    variable, other = keras.Variable([1.0]), keras.Variable([1.0])
    optimizer = keras.optimizers.SGD(1.0, use_ema=True, gradient_accumulation_steps=2)
    for _ in range(2):
        optimizer.apply([tf.constant([0.25])], [variable])
    assert _internals.batches_trained(optimizer) == 2
    assert "average" in _internals.weight_average(optimizer, variable).name
    assert _internals.weight_average(optimizer, other) is None


def test_the_module_of_ops():
    inputs = keras.Input((1,))
    _, op = keras.Model(inputs, -inputs).get_config()["layers"]
    assert op["module"].startswith(_internals.KERAS_OPS_MODULE)


def test_own_weights():
    layer = keras.layers.BatchNormalization()
    layer.build((None, 2))
    names = [variable.name for variable in _internals.own_weights(layer)]
    assert names == ["gamma", "beta", "moving_mean", "moving_variance"]


def test_checkpoint_state(tmp_path):
    state = _internals.checkpoint_state(model_checkpoint_path="step-1")
    (tmp_path / "checkpoint").write_text(text_format.MessageToString(state))
    assert tf.train.get_checkpoint_state(tmp_path).model_checkpoint_path == str(tmp_path / "step-1")


def test_saved_model_fingerprint(tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(weight=tf.Variable(1.0)), tmp_path)
    original = tf.saved_model.experimental.read_fingerprint(str(tmp_path))
    (tmp_path / "fingerprint.pb").write_bytes(_internals.saved_model_fingerprint(str(tmp_path)))
    again = tf.saved_model.experimental.read_fingerprint(str(tmp_path))
    assert again.singleprint() == original.singleprint()


def test_epoch_logs():
    class Model(keras.Sequential):
        def train_step(self, data):
            return {**super().train_step(data), "extra": 1.0}

    model = Model([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    _internals.keep_in_epoch_logs(model, "extra")
    logs = model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0).history
    assert logs["extra"] == [1.0]
    assert "_get_metrics_result_or_logs" in vars(model).keys() & set(dir(keras.Model))
    _internals.reset_epoch_logs(model)
    assert "_get_metrics_result_or_logs" not in vars(model)


def test_keras_mask():
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    assert _internals.keras_mask(embedded).numpy().tolist() == [[True, False]]
    assert _internals.keras_mask(embedded + 1) is None
