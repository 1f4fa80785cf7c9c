import pytest

from pruner import PrunerError, Recipe
from pruner.recipes.plan import make_plan
from pruner.reporting.build import dry_run_report
from pruner.weights.tensors import TensorInfo

TENSORS = [
    TensorInfo("embed/embeddings", (100, 8), "float32", "embedding", "io"),
    TensorInfo("conv/kernel", (3, 3, 4, 8), "float32", "kernel", "ssio"),
    TensorInfo("depthwise/kernel", (3, 3, 8, 1), "float32", "depthwise", "ssio"),
    TensorInfo("gru/bias", (2, 24), "float32", "bias"),
    TensorInfo("head/kernel", (10, 4), "float32", "kernel", "io", assumed=True),
    TensorInfo("head/bias", (4,), "float32", "bias"),
    TensorInfo("adam/head/kernel", (10, 4), "float32", "optimizer"),
    TensorInfo("ema/head/kernel", (10, 4), "float32", "optimizer", follows="head/kernel"),
]


def plan(**recipe):
    return make_plan(Recipe(**recipe), TENSORS)


def test_only_kernels_are_pruned_even_under_a_star():
    result = plan(rules=[{"match": "*", "sparsity": 0.5}])
    assert list(result.targets) == ["conv/kernel", "head/kernel"]
    assert result.followers == {"ema/head/kernel": "head/kernel"}
    assert set(result.skipped.values()) == {"not a kernel"}


def test_a_role_brings_in_what_it_matches():
    result = plan(rules=[{"match": ["depthwise/*", "embed/*"], "role": "kernel", "sparsity": 0.5}])
    assert list(result.targets) == ["embed/embeddings", "depthwise/kernel"]


def test_the_first_rule_wins_and_its_amount_replaces_the_inherited_one():
    rules = [{"match": "head/*", "pattern": "2:4"}, {"match": "*/kernel", "block": "2x2"}]
    targets = plan(sparsity=0.5, pooling="max", rules=rules).targets
    head, conv = targets["head/kernel"].options, targets["conv/kernel"].options
    assert (head.amount, head.block, head.pooling) == ({"pattern": "2:4"}, (1, 1), "max")
    assert (conv.amount, conv.block) == ({"sparsity": 0.5}, (2, 2))


def test_a_top_level_layout_applies_to_tensors_of_its_rank():
    targets = plan(sparsity=0.5, layout="oi").targets
    assert [target.grid.layout for target in targets.values()] == ["ssio", "oi"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            [{"match": "haed/*"}],
            "rules[0].match: 'haed/*' matches no tensor; the nearest name is 'h",
        ),
        ([{"match": ["head/*", "tail/*"]}], "'tail/*' matches no tensor"),
        ([{"match": "*"}, {"match": "head/*"}], "rules[1].match: earlier rules take every tensor"),
        ([{"match": "embed/*", "sparsity": 0.1}], "add `role: kernel`"),
        ([{"match": "head/bias", "role": "kernel"}], "head/bias: fewer than two axes"),
        ([{"match": "conv/*", "layout": "oi"}], "conv/kernel: layout 'oi' needs a letter"),
        ([{"match": "*", "skip": True}], "would prune nothing: every kernel is skipped"),
        ([{"match": "*", "sparsity": 0.001}], "would prune nothing: no tensor loses"),
        ([{"match": "*", "pattern": "4:4"}], "would prune nothing"),
    ],
)
def test_rules_that_cannot_apply(rules, message):
    with pytest.raises(PrunerError) as error:
        plan(sparsity=0.5, rules=rules)
    assert message in str(error.value)


def test_a_recipe_without_an_amount_prunes_nothing():
    with pytest.raises(PrunerError, match="give a sparsity"):
        plan(block=(4, 4))


def test_a_quantised_kernel_gets_a_warning():
    tensors = [*TENSORS, TensorInfo("int/kernel", (4, 4), "int8", "kernel")]
    (warning,) = make_plan(Recipe(sparsity=0.5), tensors).warnings
    assert warning.startswith("int/kernel is int8 and stays dense")


def test_a_dry_run_counts_what_does_not_depend_on_values():
    report = dry_run_report(plan(sparsity=0.5, rules=[{"match": "head/*", "pattern": "1:4"}]))
    assert (report["conv/kernel"].removed, report["head/kernel"].removed) == (144, 28)
    assert (report.removed, report.selected, report.weights) == (172, 328, 1252)
    assert report["head/kernel"].assumed
    assert dry_run_report(plan(sparsity=0.5, allocation="global")).removed is None


def test_a_layer_name_is_led_to_its_kernel():
    tensors = [
        TensorInfo("head/kernel", (4, 4), "float32", "kernel"),
        TensorInfo("head/bias", (4,), "float32", "bias"),
    ]
    with pytest.raises(ValueError, match="nearest name is 'head/kernel'"):
        make_plan(Recipe(sparsity=0.5, rules=[{"match": "head", "skip": True}]), tensors)


QUANTISED = [
    TensorInfo("proj.weight", (64, 1), "bfloat16", "quantised"),
    TensorInfo("proj.scales", (4, 8), "float16", "quantised"),
]


def test_no_rule_reaches_quantised_tensors():
    recipe = Recipe(sparsity=0.5, rules=[{"match": "*", "role": "kernel"}])
    result = make_plan(recipe, [*TENSORS, *QUANTISED])
    assert result.skipped["proj.weight"] == result.skipped["proj.scales"] == "quantised"
    assert result.warnings == (
        "proj.weight is quantised and stays dense, like 1 more; prune before quantising",
    )


def test_a_model_that_is_all_quantised_is_refused_as_such():
    with pytest.raises(PrunerError, match=r"prune nothing: proj\.weight is quantised"):
        make_plan(Recipe(sparsity=0.5), QUANTISED)


@pytest.mark.parametrize("role", ["other", "depthwise", "router"])
def test_a_warning_says_why_most_weights_stay_dense(role):
    tensors = [*TENSORS, TensorInfo("bank", (4, 20, 20), "float32", role)]
    (warning,) = make_plan(Recipe(sparsity=0.5), tensors).warnings
    assert warning.startswith("84% of the weights outside embeddings stay dense")
    assert f"bank has the role {role!r}" in warning


@pytest.mark.parametrize(
    ("role", "recipe"),
    [
        ("embedding", {"sparsity": 0.5}),
        ("optimizer", {"sparsity": 0.5}),
        ("other", {"sparsity": 0.5, "rules": [{"match": "bank", "skip": True}]}),
        ("other", {"sparsity": 0.5, "rules": [{"match": "bank", "role": "kernel"}]}),
        ("other", {"rules": [{"match": "head/kernel", "sparsity": 0.5}]}),
    ],
)
def test_what_is_dense_by_intent_gets_no_warning(role, recipe):
    tensors = [*TENSORS, TensorInfo("bank", (4, 20, 20), "float32", role)]
    assert make_plan(Recipe(**recipe), tensors).warnings == ()


def test_a_rule_may_skip_a_stored_copy_but_not_prune_it_alone():
    tensors = [
        *TENSORS,
        TensorInfo("tied", (100, 8), "float32", "embedding", follows=TENSORS[0].name),
    ]
    skipping = Recipe(sparsity=0.5, rules=[{"match": "tied", "skip": True}])
    assert make_plan(skipping, tensors).skipped["tied"] == "follows embed/embeddings"
    with pytest.raises(PrunerError, match="tied: follows embed/embeddings"):
        make_plan(Recipe(rules=[{"match": "tied", "sparsity": 0.5}]), tensors)
