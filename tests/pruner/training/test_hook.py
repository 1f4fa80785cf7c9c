import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from pruner import PrunerError, PruningHook, PruningWarning, Recipe, compute_mask, prune_model
from pruner.training import hook as hook_module
from tests.mask_oracle import expected_mask
from tests.pruner.training.helpers import RAMP, RECIPE, X, Y, kernels, network, share_of_zeros

pytestmark = pytest.mark.filterwarnings("error::pruner.PruningWarning")

MODES = {
    "python": lambda function: function,
    "graph": tf.function,
    "xla": lambda function: tf.function(function, jit_compile=True),
}


def variables():
    rng = np.random.default_rng(0)
    shapes = {"conv": (3, 6, 5), "dense": (10, 7), "bias": (7,)}
    return [tf.Variable(rng.normal(size=s).astype("float32"), name=n) for n, s in shapes.items()]


def train(weights, step, numbers):
    """Move every weight off zero as an optimizer would, and yield after each `step()`."""
    for number in numbers:
        rng = np.random.default_rng(number)
        for weight in weights:
            weight.assign_add(rng.normal(scale=0.1, size=weight.shape).astype("float32"))
        step()
        yield number + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.6, "block": (3, 3), "pooling": "l2"},
        {"sparsity": 0.5, "block": (2, 1), "balanced": True},
        {"threshold": 0.2},
        {"pattern": "2:4"},
    ],
)
def test_library_model_and_hook_give_the_same_masks_and_report(options):
    hooked, pruned = network(), network()
    dense = kernels(hooked)
    hook = PruningHook(hooked, Recipe(**options))
    report = prune_model(pruned, Recipe(**options))
    assert hook.report() == report.model_copy(update={"remarks": ()})
    assert list(hook.masks) == ["hidden/kernel", "head/kernel"]
    for before, mask, ours, theirs in zip(
        dense, hook.masks.values(), kernels(hooked), kernels(pruned), strict=True
    ):
        np.testing.assert_array_equal(mask, compute_mask(before, **options))
        np.testing.assert_array_equal(mask, expected_mask(before, **options))
        assert ours.tobytes() == theirs.tobytes()


def test_masks_follow_the_schedule_and_removed_weights_are_plus_zero():
    weights = variables()
    hook = PruningHook(weights, Recipe(sparsity=0.8, schedule=RAMP | {"frequency": 3}))
    removed = []
    for _ in train(weights, hook.step, range(12)):
        mask, values = hook.masks["dense"].numpy(), weights[1].numpy()
        np.testing.assert_array_equal(values.view("int32") != 0, mask)
        removed.append(int((~mask).sum()))
    at_5, at_8 = (round(70 * 0.8 * (1 - (left / 8) ** 3)) for left in (5, 2))
    assert removed == [0] * 4 + [at_5] * 3 + [at_8] * 2 + [56] * 3
    assert list(hook.masks) == ["conv", "dense"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(sparsity=0.7, block=(2, 2), allocation="global", schedule=RAMP),
        Recipe(sparsity=0.7, allocation="erk", schedule=RAMP | {"threshold_decay": 0.5}),
        Recipe(threshold=0.5, rules=[{"match": "conv", "pattern": "1:2"}], schedule=RAMP),
    ],
    ids=["global", "erk with decay", "threshold and pattern"],
)
def test_python_graph_and_xla_give_the_same_weights(recipe):
    trails = []
    for wrap in MODES.values():
        weights = variables()
        steps = train(weights, wrap(PruningHook(weights, recipe).step), range(11))
        trails.append([[weight.numpy().tobytes() for weight in weights] for _ in steps])
        assert share_of_zeros(weights[0].numpy(), weights[1].numpy()) > 0.4
    assert trails[0] == trails[1] == trails[2]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["python", "xla"])
def test_a_function_of_the_step_replaces_the_formula(mode):
    def ramp(step):
        if step < 2:
            return 0.0
        return 0.5 if step < 4 else 1.0

    weights = variables()
    hook = PruningHook(weights, Recipe(sparsity=0.8, schedule={"frequency": 1}), ramp=ramp)
    steps = train(weights, MODES[mode](hook.step), range(5))
    assert [share_of_zeros(weights[1].numpy()) for _ in steps] == [0, 0.4, 0.4, 0.8, 0.8]
    assert not hook.report().warnings


def test_threshold_decay_averages_thresholds_until_the_final_update():
    kernel = tf.Variable(np.arange(1.0, 101).reshape(10, 10), name="kernel")
    schedule = {"end_step": 4, "frequency": 1, "power": 1, "threshold_decay": 0.75}
    hook = PruningHook([kernel], Recipe(sparsity=0.8, schedule=schedule))
    expected = 0.25 * 1
    for new in (21, 41, 61):
        hook.step()
        expected = 0.75 * expected + 0.25 * new
        assert hook.thresholds == {"kernel": expected}
        assert np.sum(kernel.numpy() == 0) == np.ceil(expected) - 1
    hook.step()
    assert (hook.thresholds, share_of_zeros(kernel.numpy())) == ({"kernel": 81}, 0.8)


def test_keep_zeros_holds_single_zeros_but_not_a_zero_initialised_kernel():
    weights = [*variables(), tf.Variable(tf.zeros([4, 4]), name="fresh")]
    PruningHook(weights[:2], Recipe(sparsity=0.3))
    before = weights[1].numpy() != 0
    hook = PruningHook(weights, Recipe(keep_zeros=True, block=(2, 2)))
    list(train(weights, hook.step, range(2)))
    np.testing.assert_array_equal(weights[1].numpy() != 0, before)
    assert weights[3].numpy().all()
    assert hook.report()["dense"].sparsity == 0.3


def test_keep_zeros_holds_them_while_a_ramp_goes_further():
    weights = variables()
    PruningHook(weights, Recipe(sparsity=0.5))
    zeros = weights[1].numpy() == 0
    hook = PruningHook(weights, Recipe(sparsity=0.8, keep_zeros=True, schedule=RAMP))
    for _ in train(weights, hook.step, range(10)):
        assert not weights[1].numpy()[zeros].any()
    assert share_of_zeros(weights[1].numpy()) == 0.8


@pytest.mark.slow
def test_raw_variables_and_weight_averages_stay_masked_in_a_compiled_loop():
    model, optimizer = network(), keras.optimizers.AdamW(0.1, use_ema=True)
    raw = [weight.value for weight in model.trainable_weights]
    hook = PruningHook(model, RECIPE, optimizer=optimizer)

    @tf.function(jit_compile=True)
    def train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        optimizer.apply(tape.gradient(loss, raw), raw)
        hook.step()

    for _ in range(12):
        train_step()
    assert share_of_zeros(*kernels(model)) == 0.75
    optimizer.finalize_variable_values(raw)
    assert share_of_zeros(*kernels(model)) == 0.75


def test_variables_are_named_by_key_or_by_their_own_names():
    first, second = (tf.Variable(tf.random.stateless_normal([4, 4], [0, n])) for n in (0, 1))
    module = tf.Module()
    module.weights = [first, second]
    recipe = Recipe(sparsity=0.5)
    assert list(PruningHook({"x": first, "y": second}, recipe).masks) == ["x", "y"]
    assert list(PruningHook([first, second, first], recipe).masks) == ["Variable", "Variable_1"]
    assert list(PruningHook(module, recipe).masks) == ["Variable", "Variable_1"]
    assert list(PruningHook(network().weights, recipe).masks) == ["hidden/kernel", "head/kernel"]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
def test_any_float_type_is_masked(dtype):
    kernel = tf.Variable(tf.cast([[1, -4], [3, -2]], dtype))
    PruningHook(kernel, Recipe(sparsity=0.5))
    assert kernel.numpy().astype(float).tolist() == [[0, -4], [3, 0]]


DECAYING = Recipe(sparsity=0.8, block=(2, 1), schedule=RAMP | {"threshold_decay": 0.5})


def run_after(steps):
    weights = variables()
    hook = PruningHook(weights, DECAYING)
    list(train(weights, hook.step, range(steps)))
    return tf.train.Checkpoint(weights=weights, hook=hook)


@pytest.mark.parametrize("saved_by", ["this release", "version 1"])
def test_a_checkpoint_continues_as_an_unbroken_run(saved_by, tmp_path):
    path = str(Path(__file__).with_name("hook-version-1"))  # run_after(5).write(path)
    if saved_by == "this release":
        path = run_after(5).write(str(tmp_path / "state"))
    resumed = run_after(0)
    resumed.read(path).assert_consumed()
    list(train(resumed.weights, resumed.hook.step, range(5, 9)))
    unbroken = run_after(9)
    assert resumed.hook.thresholds == unbroken.hook.thresholds
    for ours, theirs in zip(resumed.weights, unbroken.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_checkpoint_of_a_later_version_or_of_other_tensors_is_refused(tmp_path, monkeypatch):
    path = run_after(1).write(str(tmp_path / "state"))
    header = tf.train.load_variable(path, "hook/_state/header/.ATTRIBUTES/py_state")
    assert json.loads(header)["version"] == 1
    with pytest.raises(PrunerError, match="masks for other tensors"):
        tf.train.Checkpoint(hook=PruningHook(variables()[:1], DECAYING)).read(path)
    monkeypatch.setattr(hook_module, "STATE_VERSION", 0)
    with pytest.raises(PrunerError, match="has version 1"):
        run_after(0).read(path)


def test_the_report_of_a_short_run_names_the_sparsity_reached():
    with pytest.warns(PruningWarning, match=r"reached \d+\.\d% sparsity at step 5.* step 10"):
        assert run_after(5).hook.report().warnings


@pytest.mark.parametrize("ignored", [{"method": "wanda"}, {"calibration": {"data": "x.npz"}}])
def test_calibration_is_said_not_to_apply(ignored):
    with pytest.warns(PruningWarning, match="ignores the recipe's calibration"):
        PruningHook(variables(), Recipe(sparsity=0.5, **ignored))


@pytest.mark.parametrize(
    ("settings", "ramp", "message"),
    [
        ({"schedule": {"begin_step": 5}}, None, "schedule with an end_step"),
        ({"schedule": RAMP | {"initial_sparsity": 0.9}}, None, "above the final sparsity"),
        ({"schedule": RAMP | {"threshold_decay": 0.5}, "balanced": True}, None, "no single"),
        ({}, lambda step: 80, r"ramp\(0\) must be between 0 and 1, got 80"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused_and_changes_nothing(settings, ramp, message):
    weights = variables()
    with pytest.raises(PrunerError, match=message):
        PruningHook(weights, Recipe(sparsity=0.5, **settings), ramp=ramp)
    assert all(weight.numpy().all() for weight in weights)


def test_bad_weights_are_refused():
    with pytest.raises(PrunerError, match="found ndarray"):
        PruningHook([np.ones((2, 2))], RECIPE)
    with pytest.raises(PrunerError, match="broken holds NaN"):
        PruningHook({"broken": tf.Variable([[np.nan, 1.0]])}, Recipe(sparsity=0.5))
