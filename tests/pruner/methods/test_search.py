import itertools
from dataclasses import replace

import keras
import numpy as np
import pytest
from ruamel.yaml import YAML

from pruner import PrunerError, Recipe, prune_checkpoint, prune_model, shrink_model
from pruner.evaluation.evaluator import Evaluator
from pruner.methods import shrinking
from pruner.methods.search.greedy_path import CostCurve, GreedyPath
from pruner.reporting.html import as_html
from pruner.reporting.report import Candidate
from tests.pruner.methods.samples import (
    correlated,
    dense,
    relative_error,
    sequential,
    weight_bytes,
)

pytestmark = pytest.mark.usefixtures("times_by_size")
X, UNSEEN = correlated(512, 16), correlated(64, 16, seed=1)


def network():
    """Its first layer has each unit four times over, so it can lose far more than its second."""
    model = sequential([16], dense(64, "a", "tanh"), dense(32, "b", "tanh"), dense(8, "c"))
    first, bias, second, *rest = model.get_weights()
    model.set_weights([np.tile(first[:, :16], 4), np.tile(bias[:16], 4), second / 3, *rest])
    return model


def speed(model, small):
    return (300 + model.count_params()) / (300 + small.count_params())


def test_each_step_has_the_least_cost_for_its_saving():
    random = np.random.default_rng(0)
    curves = [
        CostCurve(np.arange(4.0) * saving, np.cumsum([0, *np.sort(random.random(3))]))
        for saving in (1, 2, 5)
    ]
    path = GreedyPath(curves)

    def totals(settings):
        return np.sum(
            [(d.savings[at], d.costs[at]) for d, at in zip(curves, settings, strict=True)], axis=0
        )

    every = [totals(settings) for settings in itertools.product(range(4), repeat=3)]
    for step in range(path.last_step + 1):
        saving, cost = totals(path.amounts(step))
        assert saving == path.savings[step]
        assert cost == pytest.approx(min(own for saved, own in every if saved >= saving))


@pytest.mark.slow
def test_a_speedup_is_met_where_it_costs_least_and_its_rules_repeat_the_widths():
    model = network()

    small, report = shrink_model(model, Recipe(shrink="auto", goal={"speedup": 2}), X, UNSEEN)

    assert report.comparison.times_faster == speed(model, small) >= 2
    assert not report.comparison.chosen_on_these
    assert [layer.units for layer in small.layers] == [24, 32, 8]
    uniform, _ = shrink_model(model, Recipe(shrink=0.4), X, UNSEEN)
    assert speed(model, uniform) <= speed(model, small)
    errors = [relative_error(own(UNSEEN), model(UNSEEN)) for own in (small, uniform)]
    assert errors[0] < errors[1]
    assert [candidate.chosen for candidate in report.candidates] == [True]

    lines = str(report).splitlines()
    pasted = YAML(typ="safe").load("\n".join(lines[lines.index("rules:") :][:2]))
    again, _ = shrink_model(model, Recipe(**pasted), X)
    assert [layer.units for layer in again.layers] == [24, 32, 8]
    assert as_html(report).count("<circle") == 1


@pytest.mark.slow
def test_shrinking_goes_as_far_as_a_drop_allows():
    model = network()
    small, report = shrink_model(model, Recipe(shrink="auto", goal={"max_drop": "3%"}), X, UNSEEN)
    assert relative_error(small(UNSEEN), model(UNSEEN)) <= 0.03
    assert small.layers[0].units <= 24
    assert "was chosen on" in str(report).splitlines()[-1]


@pytest.mark.slow
def test_sparsity_is_shared_by_sensitivity_within_a_drop_and_its_rules_repeat_it():
    model, expected = network(), network()(UNSEEN)
    recipe = Recipe(sparsity="auto", block=(2, 2), goal={"max_drop": 0.05})

    report = prune_model(model, recipe, X, UNSEEN)

    assert relative_error(model(UNSEEN), expected) <= 0.05
    assert report["b/kernel"].sparsity > 0.3 > (report["c/kernel"].sparsity or 0)
    assert len(report.candidates) <= 5
    again = prune_model(network(), Recipe(block=(2, 2), rules=report.rules), X, UNSEEN)
    assert [row.removed for row in again.tensors] == [row.removed for row in report.tensors]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shrink": 0.25, "goal": {"speedup": 2}}, r"speedup of 2 was missed.*1\.\d+ times as"),
        ({"sparsity": 0.9, "goal": {"max_drop": "1%"}}, r"at most 1% was missed.*error 0\.\d"),
        ({"shrink": "auto", "goal": {"speedup": 4, "max_drop": 0.001}}, "0.1% was missed"),
        ({"sparsity": "auto", "goal": {"max_drop": 0}}, "at most 0% was missed"),
    ],
    ids=str,
)
def test_a_missed_goal_gives_the_figures_and_writes_nothing(tmp_path, settings, message):
    network().save(tmp_path / "model.keras")
    np.savez(tmp_path / "x.npz", X)
    recipe = Recipe(**settings, calibration={"data": tmp_path / "x.npz"})
    with pytest.raises(PrunerError, match=message):
        prune_checkpoint(tmp_path / "model.keras", tmp_path / "out.keras", recipe)
    assert {path.name for path in tmp_path.iterdir()} == {"model.keras", "x.npz"}


@pytest.mark.slow
def test_a_gate_passes_or_leaves_a_live_model_as_it_was():
    model = network()
    before = weight_bytes(model)
    with pytest.raises(PrunerError, match="was missed"):
        prune_model(model, Recipe(sparsity=0.9, goal={"max_drop": 0.01}), evaluation=UNSEEN)
    assert weight_bytes(model) == before
    assert prune_model(model, Recipe(sparsity=0.1, goal={"max_drop": 0.1}), X).comparison.drop < 0.1


def test_an_impossible_speedup_is_refused_before_any_calibration(monkeypatch):
    monkeypatch.setattr(shrinking, "StatisticsCollector", None)
    model = network()
    narrowest = sequential([16], *(keras.layers.Dense(8) for _ in range(3)))
    with pytest.raises(PrunerError, match=f"out of reach.* {speed(model, narrowest):.2f} times"):
        shrink_model(model, Recipe(shrink="auto", goal={"speedup": 10}), X)


@pytest.mark.slow
def test_an_interrupt_in_a_later_candidate_changes_nothing(monkeypatch):
    calls = itertools.count()

    def interrupted(self, outcome):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return Candidate(removed=0.5, times_faster=None, drop=0), 0

    monkeypatch.setattr("pruner.methods.search.search.Search._candidate", interrupted)
    model = network()
    before = weight_bytes(model)
    with pytest.raises(KeyboardInterrupt):
        prune_model(model, Recipe(sparsity="auto", goal={"max_drop": 0.05}), X)
    assert weight_bytes(model) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shrink": "auto"}, "auto needs something to search for"),
        ({"drop_layers": "auto"}, "auto needs something to search for"),
        ({"drop_layers": 1, "sparsity": 0.5}, "drop_layers and sparsity exclude each other"),
        ({"drop_layers": 0}, "a number of layers from 1 up"),
        ({"drop_layers": [1, 2]}, "names that --dry-run prints"),
        ({"drop_layers": True}, "a number of layers from 1 up"),
        ({"shrink": 0.5, "goal": {"max_size": "1,5 MB"}}, "such as 100kB"),
        ({"shrink": 0.5, "goal": {"max_size": 0}}, "above 0"),
        ({"shrink": 0.5, "goal": {}}, "give a speedup, a max_drop, a max_size"),
        ({"shrink": 0.5, "sparsity": 0.5}, "exclude each other"),
        ({"shrink": 0.5, "rules": [{"match": "a", "pattern": "2:4"}]}, "shrink first"),
        ({"shrink": 75}, "write 0.75 or 75%"),
    ],
    ids=str,
)
def test_recipes_that_cannot_be_met_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**settings)


def test_a_search_or_a_gate_without_data_says_what_to_pass():
    with pytest.raises(PrunerError, match="auto needs sample input; pass calibration="):
        shrink_model(network(), Recipe(shrink="AUTO", goal={"speedup": 2}))
    with pytest.raises(PrunerError, match="goal needs samples to measure on; pass evaluation="):
        shrink_model(network(), Recipe(shrink=0.5, goal={"speedup": 2}))


@pytest.mark.slow
@pytest.mark.parametrize("error", [1.1, 1.2])
def test_a_reachable_speedup_is_met_although_early_timings_were_too_hopeful(monkeypatch, error):
    model, truly = sequential([16], dense(512, "a", "tanh"), dense(8, "b")), Evaluator.speedup

    def hopeful(evaluator, other, *rest):
        is_calibrated = not np.array_equal(other.read("b/bias"), model.get_weights()[-1])
        true = truly(evaluator, other)
        return true if is_calibrated else replace(true, times_faster=true.times_faster * error)

    monkeypatch.setattr(Evaluator, "speedup", hopeful)
    small, report = shrink_model(model, Recipe(shrink="auto", goal={"speedup": 2}), X, UNSEEN)
    assert 2 <= report.comparison.times_faster == speed(model, small) < 2.3
    assert report.candidates[0].times_faster < 2


@pytest.mark.parametrize(("text", "size"), [("100kB", 100_000), ("1.5 MiB", 1_572_864), (900, 900)])
def test_a_size_is_read_as_users_write_it(text, size):
    assert Recipe(shrink=0.5, goal={"max_size": text}).goal.max_size == size


@pytest.mark.slow
def test_a_search_for_a_size_writes_nearly_the_largest_file_within_it(tmp_path):
    sequential([16], dense(512, "a", "tanh"), dense(8, "b")).save(tmp_path / "model.keras")
    np.savez(tmp_path / "x.npz", X)
    recipe = Recipe(
        shrink="auto", goal={"max_size": "40kB"}, calibration={"data": tmp_path / "x.npz"}
    )
    report = prune_checkpoint(tmp_path / "model.keras", tmp_path / "out.keras", recipe)
    assert 37_000 < (tmp_path / "out.keras").stat().st_size <= 40_000
    assert report.comparison.file_size == pytest.approx(40_000, abs=3000)

    recipe = recipe.model_copy(update={"goal": Recipe(goal={"max_size": "1kB"}).goal})
    with pytest.raises(PrunerError, match=r"max_size: 1\.0 kB is out of reach"):
        prune_checkpoint(tmp_path / "model.keras", tmp_path / "small.keras", recipe)


@pytest.mark.slow
@pytest.mark.parametrize("amount", [{"sparsity": 0.5}, {"shrink": 0.5}], ids=str)
def test_a_size_is_a_gate_without_any_samples(tmp_path, amount):
    network().save(tmp_path / "model.keras")
    paths = tmp_path / "model.keras", tmp_path / "out.keras"
    with pytest.raises(PrunerError, match="at most 1,000 bytes was missed"):
        prune_checkpoint(*paths, Recipe(**amount, goal={"max_size": "1kB"}))
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]
    prune_checkpoint(*paths, Recipe(**amount, goal={"max_size": "1MB"}))
    assert paths[1].exists()


@pytest.mark.slow
@pytest.mark.parametrize("amount", [{"shrink": "auto"}, {"sparsity": "auto"}], ids=str)
def test_layers_without_a_gradient_are_measured_alone_and_still_ranked(amount):
    inputs = keras.Input([16])
    model = keras.Model(inputs, keras.ops.stop_gradient(network()(inputs)))
    expected, recipe = model(UNSEEN), Recipe(**amount, goal={"max_drop": "3%"})
    if recipe.shrinks:
        model, report = shrink_model(model, recipe, X, UNSEEN)
    else:
        report = prune_model(model, recipe, X, UNSEEN)
    assert relative_error(model(UNSEEN), expected) <= 0.03
    assert report.model_sparsity > 0.25
