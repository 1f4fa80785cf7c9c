"""Every output is measured by its own labels, and no offset or state hides what pruning cost."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pruner import PrunerError, PruningWarning, Recipe, compare, prune_model, shrink_model
from pruner.data import load_samples
from pruner.evaluation.evaluator import Evaluator
from tests.pruner.models.doubles import Function

X = np.random.default_rng(0).normal(size=(200, 6)).astype("float32")


def two_heads():
    x = keras.Input([6])
    return keras.Model(x, {name: layers.Dense(4, "softmax")(x) for name in ("kind", "colour")})


@pytest.mark.slow
def test_a_model_agrees_with_its_own_saved_model_whatever_the_order_of_its_outputs(tmp_path):
    model = two_heads()
    model.export(tmp_path, verbose=False)
    assert compare(model, tmp_path, X).worst_drop == 0


def test_a_dict_of_labels_goes_by_the_names_of_the_outputs():
    model = two_heads()
    labels = {name: np.argmax(y, -1) for name, y in model(X).items()}

    both = compare(model, model, (X, labels))
    second = compare(model, model, (X, {"colour": labels["colour"]}))

    assert (both.metric, both.dense, both.further_drops[0].metric) == ("accuracy", 1, "accuracy")
    assert (second.metric, second.further_drops[0].metric) == ("agreement", "accuracy")


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_regression_is_also_measured_about_its_mean_if_that_is_large(offset):
    def regression(scale):
        kernel, bias = map(keras.initializers.Constant, (scale, [offset, offset / 10]))
        return keras.Sequential([keras.Input([6]), layers.Dense(2, None, True, kernel, bias)])

    dense, halved = regression(1), regression(0.5)
    old, new = np.asarray(dense(X), float), np.asarray(halved(X), float)
    origin = old.mean(0) if offset else 0

    found = compare(dense, halved, X)

    assert found.drop == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old))
    assert found.worst_drop == pytest.approx(
        np.linalg.norm(new - old) / np.linalg.norm(old - origin)
    )


def compared(dense, pruned, data, task="other"):
    """Compare two functions of a batch."""
    dense = Function(dense, task)
    samples = load_samples(data, dense, purpose="evaluation")
    return Evaluator(dense, samples).compare(Function(pruned, task))


def test_a_second_output_is_also_measured_about_its_mean():
    found = compared(lambda x: [x, x + 1000], lambda x: [x, 0 * x + 1000], X)
    assert found.drop < 0.01
    assert found.worst_drop == pytest.approx(1, abs=0.05)


def test_embeddings_are_also_measured_about_their_mean():
    found = compared(lambda x: x + 30, lambda x: 0 * x + 30, X, "embedding")
    assert found.drop < 0.01
    assert found.worst_drop == pytest.approx(1, abs=0.05)


def test_logits_that_rule_a_class_out_do_not_swamp_the_error():
    found = compared(lambda x: np.where(x > 0, x, -1e9), lambda x: np.where(x > 0, x / 2, -1e9), X)
    assert found.drop == pytest.approx(0.5)


def test_labels_of_one_class_do_not_hide_that_a_multi_label_model_never_says_yes():
    found = compared(lambda x: x - 1, lambda x: x - 100, (X, X.argmax(1)), "binary logits")
    assert (found.metric, found.drop, found.worst_drop) == ("accuracy", 0, 1)


def test_the_rare_class_of_a_second_output_is_watched():
    def model(bias):
        x, kernel = keras.Input([6]), keras.initializers.Constant(1)
        fraud = layers.Dense(1, "sigmoid", True, kernel, keras.initializers.Constant(bias))
        return keras.Model(x, {"kind": layers.Softmax()(x), "fraud": fraud(x)})

    labels = {"kind": X.argmax(1), "fraud": (X.sum(1) > 3.5).astype(int)}
    with pytest.warns(PruningWarning, match=r"rarer classes \(output fraud\)"):
        found = compare(model(-3.5), model(-100), (X, labels))
    assert found.further_drops[0].drop < 0.1
    assert found.worst_drop == 1


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("colour", lambda y: (y + 1) % 4, "only 0.0% on the evaluation data of output colour"),
        ("colour", lambda y: y + 1, "do not fit output colour: the model's classes are 0 to 3"),
        ("color", lambda y: y, "'color' is none of the outputs"),
    ],
)
def test_the_labels_of_a_second_output_are_checked_as_the_first_ones_are(key, change, message):
    model = two_heads()
    kind, colour = (np.argmax(y, -1) for y in model(X).values())
    recipe = Recipe(sparsity=0.1, goal={"max_drop": 0.5})
    with pytest.raises(PrunerError, match=message):
        prune_model(model, recipe, evaluation=(X, {"kind": kind, key: change(colour)}))


@pytest.mark.parametrize("labels", [X[:, 0], np.zeros(len(X))], ids=["targets", "placeholders"])
def test_a_second_output_that_is_no_classifier_may_have_any_labels(labels):
    x = keras.Input([6])
    model = keras.Model(x, [layers.Softmax()(x), layers.Dense(3)(x)])
    recipe = Recipe(sparsity=0.9, goal={"max_drop": 0.01})
    with pytest.raises(PrunerError, match=r"goal .* was missed.* a relative error of"):
        prune_model(model, recipe, evaluation=(X, [X.argmax(1), labels]))


@pytest.mark.parametrize("as_list", [False, True])
def test_each_loss_says_which_of_its_labels_are_ignored(as_list):
    model = two_heads()
    losses = [keras.losses.SparseCategoricalCrossentropy(ignore_class=n) for n in (0, 255)]
    model.compile(loss=dict(zip(model.output, losses, strict=True)))
    labels = {name: np.argmax(y, -1) for name, y in model(X).items()}
    labels["kind"][:50], labels["colour"][:50] = 0, 255

    found = compare(model, model, (X, list(labels.values()) if as_list else labels))

    assert (found.dense, found.samples) == (1, np.count_nonzero(labels["kind"]))
    assert found.further_drops[0].metric == "accuracy"


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_a_stateful_model_carries_its_state_from_batch_to_batch(saved, tmp_path):
    def streaming(scale):
        keras.utils.set_random_seed(0)
        recurrent = layers.LSTM(8, stateful=True)
        model = keras.Sequential([keras.Input([1, 6], batch_size=5), recurrent])
        recurrent.cell.recurrent_kernel.assign(scale * recurrent.cell.recurrent_kernel)
        if saved:
            model.export(
                tmp_path / str(scale), verbose=False, input_signature=[tf.TensorSpec([5, 1, 6])]
            )
        return model

    models, steps = [streaming(1), streaming(0)], X[:65, None]

    found = compare(*([tmp_path / "1", tmp_path / "0"] if saved else models), steps)

    old, new = (model.predict(steps, batch_size=5, verbose=0) for model in models)
    assert found.drop == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old), 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("times_by_size")
def test_a_search_leaves_whole_what_reads_only_an_input_that_never_varies():
    inputs = [keras.Input([6], name=name) for name in ("seen", "missing")]
    hidden = [layers.Dense(32, name=f"of_{x.name}")(x) for x in inputs]
    model = keras.Model(inputs, layers.Dense(4)(layers.Concatenate()(hidden)))
    with pytest.warns(PruningWarning, match="the input 'missing' is the same in every sample"):
        small, _ = shrink_model(model, Recipe(shrink="auto", goal={"max_drop": 0.1}), [X, 0 * X])
    with pytest.warns(PruningWarning, match="the input 'missing'"):
        report = prune_model(model, Recipe(sparsity="auto", goal={"max_drop": 0.1}), [X, 0 * X + 1])
    assert report["of_seen/kernel"].removed
    assert not report["of_missing/kernel"].removed
    assert small.get_layer("of_seen").units < small.get_layer("of_missing").units == 32


def test_an_output_without_a_batch_axis_is_measured():
    found = compared(lambda x: [x, x.mean() + 100], lambda x: [x, x.mean() + 101], X)
    assert found.worst_drop == pytest.approx(0.01, abs=1e-3)


def test_copies_of_a_few_samples_are_too_few_for_a_goal():
    model = keras.Sequential([keras.Input([6]), layers.Dense(4, "softmax")])
    recipe = Recipe(sparsity=0.05, goal={"max_drop": 0.2})
    with pytest.warns(PruningWarning, match="may not show in only 4 different samples"):
        prune_model(model, recipe, evaluation=np.tile(X[:4], (50, 1)))
