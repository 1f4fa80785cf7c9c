"""What `models/protocol.py` promises, asked of every kind of model in the same words."""

from contextlib import closing
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.formats import open_checkpoint
from pruner.models import kind_of
from pruner.models.protocol import Shrinkable, Trainable
from pruner.weights.groups import removed_indices
from tests.pruner.methods.samples import correlated, dense
from tests.pruner.models.transformers.folders import batch_for, make_folder

pytestmark = pytest.mark.slow

SHRINKABLE = ["keras", "bert", "llama", "resnet"]


class Subject(NamedTuple):
    model: Any
    checkpoint: Any
    batch: Any

    @property
    def kernels(self):
        return [info.name for info in self.checkpoint.tensors if info.role == "kernel"]

    def scaled(self, name, factor):
        return {name: np.asarray(self.checkpoint.read(name)) * np.float32(factor)}


def residual_network():
    x = inputs = keras.Input([8])
    for n in range(2):
        x = x + dense(8, f"down{n}")(dense(12 + n, f"up{n}", "tanh")(x))
    return keras.Model(inputs, dense(3, "head")(x))


@pytest.fixture(scope="module", params=[*SHRINKABLE, "saved_model"])
def subject(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("contract") / request.param
    if request.param == "keras":
        residual_network().save(path := path.with_suffix(".keras"))
    elif request.param == "saved_model":
        residual_network().export(str(path), verbose=False)
    else:
        make_folder(path, request.param)
    with open_checkpoint(path) as checkpoint:
        model = kind_of(path).open(path, checkpoint)
        if request.param == "llama":
            batch = model.random_inputs()
        elif request.param in ("bert", "resnet"):
            batch = batch_for(model)
        else:
            batch = tf.nest.pack_sequence_as(model.input_spec.names, [correlated(3, 8)])
        assert isinstance(model, Shrinkable) == (request.param in SHRINKABLE)
        assert isinstance(model, Trainable) == (request.param in SHRINKABLE)
        yield Subject(model, checkpoint, batch)


shrinkable = pytest.mark.parametrize("subject", SHRINKABLE, indirect=True)


def assert_same(first, second, batch):
    np.testing.assert_allclose(first.run(batch)[0], second.run(batch)[0], atol=1e-4)


def pass_over(subject, batches):
    batches.append(subject.batch)
    return closing(subject.model.sequential_pass(subject.kernels, batches))


def test_new_values_chain_and_leave_the_model_as_it_was(subject):
    model, _, batch = subject
    before = model.run(batch)[0]
    first, second = subject.scaled(subject.kernels[0], 2), subject.scaled(subject.kernels[-1], 0)

    chained = model.with_values(first).with_values(second)

    assert_same(chained, model.with_values(first | second), batch)
    assert not np.allclose(model.with_values(first).run(batch)[0], before)
    assert chained.parameters == model.parameters
    np.testing.assert_array_equal(model.run(batch)[0], before)


def test_a_pass_reaches_every_kernel_and_only_its_pruned_side_sees_a_substitute(subject):
    with closing(DiskList()) as batches, pass_over(subject, batches) as layer_pass:
        order = layer_pass.order
        assert sorted(op.kernel for ops in order for op in ops) == sorted(subject.kernels)
        [(dense_side, pruned_side)] = layer_pass.observe(order[0])
        np.testing.assert_array_equal(dense_side.inputs[0], pruned_side.inputs[0])
        for op in order[0]:
            layer_pass.substitute(op.kernel, tf.constant(subject.scaled(op.kernel, 0)[op.kernel]))
        [(dense_side, pruned_side)] = layer_pass.observe(order[-1])
        assert not np.allclose(dense_side.inputs[0], pruned_side.inputs[0], atol=1e-4)


def test_gradients_predict_how_the_output_moves_when_a_kernel_is_scaled(subject):
    model, checkpoint, batch = subject
    direction = np.random.default_rng(0).normal(size=model.run(batch)[0].shape).astype("float32")
    with closing(DiskList()) as batches, pass_over(subject, batches) as layer_pass:
        [gradients] = layer_pass.output_gradients(lambda outputs: [direction])
        for ops in layer_pass.order[::2]:
            [(reached, _)] = layer_pass.observe(ops)
            name, form = ops[-1].kernel, ops[-1].form
            output = form.rows(reached.inputs[0]) @ form.matrices(
                tf.constant(checkpoint.read(name))
            )
            output *= 1 if reached.gain is None else tf.reshape(reached.gain, [-1])
            up, down = (
                model.with_values(subject.scaled(name, f)).run(batch) for f in (1.003, 0.997)
            )
            slope = np.sum((up[0] - down[0]) * direction) / 0.006
            assert np.sum(output * gradients[name]) == pytest.approx(slope, rel=0.05, abs=0.02), (
                name
            )


@shrinkable
def test_edits_chain_in_any_order_and_match_the_full_size_model(subject):
    model, checkpoint, batch = subject
    layer = [layer for layer in model.residual_layers() if not layer.obstacle][-1]
    group = next(
        group
        for group in model.groups()
        if not group.obstacle and layer.tensors.isdisjoint(cut.tensor for cut in group.cuts)
    )
    kept = {group: np.arange(group.width) % 2 == 1}
    values = subject.scaled(next(n for n in subject.kernels if n not in layer.tensors), 1.5)
    silenced = dict(values)
    for name, axes in removed_indices(kept, ["reads"]).items():
        silenced[name] = np.array(values.get(name, checkpoint.read(name)))
        for axis, indices in axes.items():
            np.moveaxis(silenced[name], axis, 0)[indices] = 0
    expected = model.with_values(silenced).skipping([layer.name])

    for edited in (
        model.with_values(values).without_layers([layer.name]).cut(kept),
        model.with_values(values).cut(kept).without_layers([layer.name]),
        model.without_layers([layer.name]).with_values(values).cut(kept),
    ):
        assert_same(edited, expected, batch)
        assert edited.parameters < model.without_layers([layer.name]).parameters


@shrinkable
def test_a_shallower_model_is_saved_whole_and_trains_on_the_dense_models_names(subject, tmp_path):
    model, checkpoint, batch = subject
    layer = next(layer for layer in model.residual_layers() if not layer.obstacle)
    shallower = model.without_layers([layer.name])

    path = tmp_path / ("small.keras" if checkpoint.files[0].suffix == ".keras" else "small")
    shallower.save(path, checkpoint, ())
    with open_checkpoint(path) as saved:
        assert_same(kind_of(path).open(path, saved), shallower, batch)

    student = shallower.student(subject.kernels)
    assert student.weights.keys() == set(subject.kernels) - layer.tensors
    assert student.activations(batch).states.keys() <= model.activations(batch).states.keys()
