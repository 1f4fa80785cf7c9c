import itertools
from dataclasses import replace

import keras
import numpy as np
import pytest
from ruamel.yaml import YAML

from pruner import PrunerError, Recipe, prune_checkpoint, prune_model, shrink_model
from pruner.evaluation.evaluator import Evaluator
from pruner.methods import shrinking
from pruner.methods.search.greedy_path import Dial, Ladder
from pruner.reporting.html import as_html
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


def test_each_rung_has_the_least_damage_for_its_saving():
    random = np.random.default_rng(0)
    dials = [
        Dial(np.arange(4.0) * saving, np.cumsum([0, *np.sort(random.random(3))]))
        for saving in (1, 2, 5)
    ]
    ladder = Ladder(dials)

    def totals(settings):
        return np.sum(
            [(d.savings[at], d.damages[at]) for d, at in zip(dials, settings, strict=True)], axis=0
        )

    every = [totals(settings) for settings in itertools.product(range(4), repeat=3)]
    for rung in range(ladder.top + 1):
        saving, damage = totals(ladder.settings(rung))
        assert saving == ladder.savings[rung]
        assert damage == pytest.approx(min(own for saved, own in every if saved >= saving))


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
    assert [candidate.chosen for candidate in report.candidates] == [True, False]

    lines = str(report).splitlines()
    pasted = YAML(typ="safe").load("\n".join(lines[lines.index("rules:") :][:2]))
    again, _ = shrink_model(model, Recipe(**pasted), X)
    assert [layer.units for layer in again.layers] == [24, 32, 8]
    assert as_html(report).count("<circle") == 2


def test_shrinking_goes_as_far_as_a_drop_allows():
    model = network()
    small, report = shrink_model(model, Recipe(shrink="auto", goal={"max_drop": "3%"}), X, UNSEEN)
    assert relative_error(small(UNSEEN), model(UNSEEN)) <= 0.03
    assert small.layers[0].units <= 24
    assert "guided the search" in str(report).splitlines()[-1]


def test_sparsity_is_shared_by_sensitivity_within_a_drop_and_its_rules_repeat_it():
    model, expected = network(), network()(UNSEEN)
    recipe = Recipe(sparsity="auto", block=(2, 2), goal={"max_drop": 0.05})

    report = prune_model(model, recipe, X, UNSEEN)

    assert relative_error(model(UNSEEN), expected) <= 0.05
    assert report["b/kernel"].sparsity > 0.3 > (report["c/kernel"].sparsity or 0)
    assert len(report.candidates) <= 5
    again = prune_model(network(), Recipe(block=(2, 2), rules=report.rules), X, UNSEEN)
    assert [row.removed for row in again.tensors] == [row.removed for row in report.tensors]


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


def test_an_interrupt_in_a_later_candidate_changes_nothing(monkeypatch):
    calls = itertools.count()

    def interrupted(self, other):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return 1.0

    monkeypatch.setattr("pruner.methods.search.validation.Probe.harm_of", interrupted)
    model = network()
    before = weight_bytes(model)
    with pytest.raises(KeyboardInterrupt):
        prune_model(model, Recipe(sparsity="auto", goal={"max_drop": 0.05}), X)
    assert weight_bytes(model) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shrink": "auto"}, "auto needs something to search for"),
        ({"sparsity": "auto", "goal": {"speedup": 2}}, "speedup needs `shrink`"),
        ({"shrink": 0.5, "goal": {}}, "give a speedup, a max_drop or both"),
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


@pytest.mark.parametrize("error", [1.06, 1.15])
def test_a_reachable_speedup_is_met_although_early_timings_were_too_hopeful(monkeypatch, error):
    model, truly = sequential([16], dense(512, "a", "tanh"), dense(8, "b")), Evaluator.speedup

    def hopeful(evaluator, other, *seconds):
        is_calibrated = not np.array_equal(other.read("b/bias"), model.get_weights()[-1])
        true = truly(evaluator, other)
        return true if is_calibrated else replace(true, times_faster=true.times_faster * error)

    monkeypatch.setattr(Evaluator, "speedup", hopeful)
    small, report = shrink_model(model, Recipe(shrink="auto", goal={"speedup": 2}), X, UNSEEN)
    assert 2 <= report.comparison.times_faster == speed(model, small) < 2.3
    assert report.candidates[0].times_faster < 2
