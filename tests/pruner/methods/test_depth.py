import keras
import numpy as np
import pytest
from ruamel.yaml import YAML

from pruner import PrunerError, Recipe, prune_checkpoint, shrink_model
from pruner.reporting.html import as_html
from pruner.reporting.terminal import rules_as_yaml
from tests.pruner.methods.samples import correlated, dense, relative_error

pytestmark = pytest.mark.usefixtures("times_by_size")
X, UNSEEN = correlated(512, 16), correlated(64, 16, seed=1)


def residual_network(sizes=(0.3, 0.01, 0.3, 0.05), skipped=()):
    """Each block's output is scaled by its entry in `sizes`."""
    x = inputs = keras.Input([16])
    for index, size in enumerate(sizes):
        if index not in skipped:
            down = dense(16, f"down{index}")
            x = keras.layers.Add(name=f"sum{index}")([x, down(dense(32, f"up{index}", "tanh")(x))])
            down.set_weights([size * weights for weights in down.get_weights()])
    return keras.Model(inputs, dense(8, "head")(x))


def blocks_of(model):
    return [int(layer.name[2:]) for layer in model.layers if layer.name.startswith("up")]


@pytest.mark.slow
def test_a_count_drops_the_layers_of_least_effect_and_the_rest_make_up_for_them():
    model = residual_network()
    small, report = shrink_model(model, Recipe(drop_layers=2), X, UNSEEN)

    assert blocks_of(small) == [0, 2]
    plain = relative_error(residual_network(skipped=(1, 3))(UNSEEN), model(UNSEEN))
    assert relative_error(small(UNSEEN), model(UNSEEN)) < plain / 2
    assert report.removed == model.count_params() - small.count_params()
    assert report.comparison.times_faster > 1.5
    assert as_html(report).count(">dropped<") == 2


@pytest.mark.slow
def test_layers_that_a_dry_run_names_are_dropped_without_data(tmp_path):
    paths = tmp_path / "model.keras", tmp_path / "small.keras"
    residual_network().save(paths[0])
    planned = prune_checkpoint(paths[0], None, Recipe(shrink=0.5), dry_run=True)
    names = [layer.name for layer in planned.layers]
    assert len(names) == 4
    assert all(name in str(planned) for name in names)

    prune_checkpoint(*paths, Recipe(drop_layers=[names[2]]))

    expected = residual_network(skipped=[2])(UNSEEN)
    np.testing.assert_allclose(keras.saving.load_model(paths[1])(UNSEEN), expected, atol=1e-5)


@pytest.mark.slow
def test_a_search_drops_layers_where_widths_alone_cannot_reach_the_speed():
    model, rules = residual_network(), [{"match": "down*", "shrink": 0}]
    with pytest.raises(PrunerError, match="out of reach"):
        shrink_model(model, Recipe(shrink="auto", rules=rules, goal={"speedup": 3.2}), X)

    recipe = Recipe(shrink="auto", drop_layers="auto", goal={"speedup": 3.2}, recover=True)
    small, report = shrink_model(model, recipe, X[:128], UNSEEN)

    assert 1 not in blocks_of(small)
    assert report.comparison.times_faster >= 3.2
    again, _ = shrink_model(model, Recipe(**YAML(typ="safe").load(rules_as_yaml(report))))
    assert again.count_params() == small.count_params()


@pytest.mark.slow
def test_a_search_drops_as_many_layers_as_a_drop_allows():
    model = residual_network((1, 0.001, 1, 0.002))
    recipe = Recipe(drop_layers="auto", goal={"max_drop": "1%"})
    assert blocks_of(shrink_model(model, recipe, X, UNSEEN)[0]) == [0, 2]


@pytest.mark.slow
def test_a_rule_that_skips_a_layer_keeps_it():
    recipe = Recipe(drop_layers=1, rules=[{"match": "up1/*", "skip": True}])
    assert blocks_of(shrink_model(residual_network(), recipe, X, UNSEEN)[0]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("wanted", "samples", "message"),
    [
        (5, X, "5 is more than the 4 that can be dropped"),
        (["nothing"], None, "has no layer 'nothing'; the nearest is"),
        (1, None, "drop_layers needs sample input"),
    ],
)
def test_a_wrong_request_names_its_cause(wanted, samples, message):
    with pytest.raises(PrunerError, match=message):
        shrink_model(residual_network(), Recipe(drop_layers=wanted), samples)
