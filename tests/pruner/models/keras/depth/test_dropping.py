from contextlib import closing
from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers

from pruner.data.disk_list import DiskList
from pruner.models.keras.model import KerasModel
from tests.pruner.models.keras.channels import oracle
from tests.pruner.models.keras.depth import networks
from tests.pruner.models.keras.depth.networks import dense_and_skipped, transformer

pytestmark = pytest.mark.slow

CASES = {
    "resnet": (networks.resnet, ["block2"]),
    "backbone": (networks.with_backbone, ["body/block2", "body/block3"]),
    "pre-norm": (partial(transformer, networks.pre_norm), ["layer1"]),
    "post-norm, padded": (partial(transformer, networks.post_norm, masked=True), ["layer0"]),
    "parallel, padded": (partial(transformer, networks.parallel, masked=True), ["layer0"]),
    "custom, padded": (partial(transformer, networks.custom, masked=True), ["layer0"]),
    "nested": (partial(transformer, networks.nested), ["layer1"]),
    "sequential": (networks.sequential, ["layer0"]),
}


def assert_close(found, expected):
    assert oracle.relative_error(found, expected) < 1e-4


def reloaded(model, tmp_path):
    path = tmp_path / "small.keras"
    model.save(path, SimpleNamespace(files=[path]), ())
    return keras.saving.load_model(path, custom_objects={"Encoder": networks.Encoder})


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:.*build")
def test_it_equals_the_model_that_was_written_without_those_layers(case, tmp_path):
    build, names = CASES[case]
    dense, expected = dense_and_skipped(build, names)
    model, x = KerasModel(dense), oracle.samples_for(dense, np.random.default_rng(0))
    before, after = oracle.run(dense, x), oracle.run(expected, x)
    assert oracle.relative_error(after, before) > 1e-3

    small = model.without_layers(names)

    assert_close(oracle.run(reloaded(small, tmp_path), x), after)
    assert_close(model.skipping(names).run(x), after)
    assert_close(model.skipping([]).run(x), before)
    assert_close(oracle.run(dense, x), before)
    listed = model.residual_layers()
    assert small.residual_layers() == [layer for layer in listed if layer.name not in names]
    gone = {name for layer in listed if layer.name in names for name in layer.tensors}
    assert (
        small.weights.keys() == model.weights.keys() - gone == KerasModel(expected).weights.keys()
    )
    assert {group.name for group in small.groups()} <= {group.name for group in model.groups()}


@pytest.fixture(scope="module")
def resnets():
    dense, expected = dense_and_skipped(networks.resnet, ["block2"])
    return dense, expected, oracle.samples_for(dense, np.random.default_rng(0))


def test_edits_chain_in_any_order(resnets, tmp_path):
    dense, _, x = resnets
    model = KerasModel(dense)
    kept = oracle.keep(model.groups(), np.random.default_rng(0))
    bias = {"head/bias": np.float32([1, 2, 3])}
    values = bias | {"block2_1_conv/bias": np.ones(6, "float32")}
    written = dense_and_skipped(networks.resnet, ["block2"])[1]
    written.get_layer("head").bias.assign(bias["head/bias"])
    by_name = {group.name: units for group, units in kept.items()}
    still_kept = {g: by_name[g.name] for g in KerasModel(written).groups() if not g.obstacle}
    expected = oracle.run_silenced(written, still_kept, x)

    for small in (
        model.with_values(values).without_layers(["block2"]).cut(kept),
        model.without_layers(["block2"]).with_values(values).cut(kept),
        model.cut(kept).without_layers(["block2"]).with_values(bias),
    ):
        assert_close(small.run(x), expected)
    assert_close(oracle.run(reloaded(small, tmp_path), x), expected)
    assert_close(model.with_values(values).skipping(["block2"]).run(x), oracle.run(written, x))


def test_the_pruned_side_of_a_pass_skips_the_dropped_layers(resnets):
    dense, expected, x = resnets
    kernels = ["block2_2_conv/kernel", "block3_2_conv/kernel", "head/kernel"]
    with closing(DiskList()) as batches:
        batches.append(x)
        with closing(KerasModel(dense).sequential_pass(kernels, batches, ["block2"])) as run:
            assert run.obstacles == {kernels[0]: "its layer is dropped"}
            [skips], [heads] = (list(run.observe(ops)) for ops in run.order)

    for side, model in enumerate([dense, expected]):
        inputs = [model.get_layer(name).input for name in ("block3_1_conv", "head")]
        found = [skips[side].skip.numpy(), heads[side].inputs[0].numpy()]
        assert_close(found, oracle.run(keras.Model(model.input, inputs), x))


def test_states_for_recovery_keep_their_names(resnets):
    dense, _, x = resnets
    model = KerasModel(dense)
    before = model.activations(x).states
    after = model.without_layers(["block2"]).activations(x).states
    assert after.keys() == {name for name in before if not name.startswith("block2")}
    np.testing.assert_allclose(after["block3_1_conv/kernel"], before["block2_1_conv/kernel"], 1e-5)


def test_an_output_keeps_its_name_and_a_shared_activation_stays():
    inputs, relu = keras.Input((4,)), layers.ReLU()
    x = layers.Dense(4, name="first")(inputs)
    hidden = relu(x + layers.Dense(4, name="a")(x))
    outputs = layers.Add(name="result")([hidden, relu(layers.Dense(4, name="b")(hidden))])
    model, samples = keras.Model(inputs, outputs), np.float32([[1, -2, 3, -4]])
    small = KerasModel(model).without_layers(["b"]).built()
    assert small.output_names == ["result"]
    assert_close(oracle.run(small, samples), oracle.run(keras.Model(inputs, hidden), samples))
