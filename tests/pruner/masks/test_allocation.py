from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pruner import Recipe
from pruner.masks import allocate, local_mapper, ranking, score_blocks
from pruner.masks.targets import allocate_by_magnitude
from pruner.methods.magnitude import StreamingMagnitudePruning
from pruner.ops import dispatch
from pruner.recipes.plan import make_plan
from pruner.weights.tensors import TensorInfo
from tests.mask_oracle import blocks_of, expected_mask


def plan_for(arrays, **recipe):
    infos = [TensorInfo(name, a.shape, a.dtype.name, "kernel") for name, a in arrays.items()]
    return make_plan(Recipe(**recipe), infos)


def masks_for(arrays, **recipe):
    plan, read = plan_for(arrays, **recipe), arrays.__getitem__
    run = StreamingMagnitudePruning(plan, read, allocate_by_magnitude(plan, read))
    return {name: run.pruned(name) != 0 for name in arrays}


def nonzero_arrays(shapes, seed=0, levels=1000, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: rng.integers(1, levels, shape).astype(dtype) for name, shape in shapes.items()}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    levels=st.sampled_from([2, 3, 1000]),
    sparsity=st.sampled_from([0.1, 0.5, 0.77, 1]),
    block=st.sampled_from([(1, 1), (2, 2), (4, 3)]),
    dtype=st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16, np.float64]),
)
def test_global_removes_the_nearest_prefix_of_one_sorted_list(seed, levels, sparsity, block, dtype):
    arrays = nonzero_arrays({"b": (9, 7), "a": (2, 5, 6)}, seed, levels)
    arrays |= nonzero_arrays({"c": (8, 8)}, seed + 1, levels, dtype)
    ranked = sorted(
        (float(score), name, at, members)
        for name, array in arrays.items()
        for at, (score, members) in blocks_of(array, block, "max").items()
    )
    totals = np.cumsum([0] + [len(members) for *_, members in ranked])
    expected = {name: np.ones(array.size, bool) for name, array in arrays.items()}
    for _, name, _, members in ranked[: np.abs(totals - sparsity * totals[-1]).argmin()]:
        expected[name][members] = False

    recipe = {"sparsity": sparsity, "block": block, "pooling": "max", "allocation": "global"}
    # Scores are counted in histograms for all the tensors, for some, or for none.
    with mock.patch.object(ranking, "_FEWEST_COUNTED", [0, 0, 16, 999][seed % 4]):
        masks = masks_for(arrays, **recipe)
    for name, mask in masks.items():
        np.testing.assert_array_equal(mask.ravel(), expected[name])


@pytest.mark.parametrize(("dtype", "passes"), [(ml_dtypes.bfloat16, 1), (np.float16, 1), ("f4", 2)])
def test_global_reads_single_weights_once_for_each_16_bits(dtype, passes):
    arrays, reads = nonzero_arrays({"a": (80, 64), "b": (64, 80)}, levels=9, dtype=dtype), []
    plan = plan_for(arrays, sparsity=0.3, allocation="global")
    shares = allocate_by_magnitude(plan, lambda name: reads.append(name) or arrays[name])
    lowest = np.argsort(np.append(*arrays.values()).astype(float), stable=True)[:3072]
    assert [round(float(shares[name]) * 5120) for name in "ab"] == list(np.bincount(lowest // 5120))
    assert reads == ["a", "b"] * passes


@pytest.mark.parametrize("kind", ["global", "erk"])
def test_a_rule_with_its_own_amount_is_outside_the_budget(kind):
    arrays = nonzero_arrays({"a": (20, 10), "b": (10, 10), "own": (10, 10)})
    rules = [{"match": "own", "sparsity": 0.1}]
    masks = masks_for(arrays, sparsity=0.8, allocation=kind, rules=rules)
    assert (~masks["own"]).sum() == 10
    assert (~masks["a"]).sum() + (~masks["b"]).sum() == 240


def test_erk_keeps_weights_in_proportion_to_the_sum_of_sizes():
    arrays = nonzero_arrays({"conv": (3, 3, 14, 20), "dense": (100, 60), "head": (4, 2)})
    masks = masks_for(arrays, sparsity=1 - 1008 / 8528, allocation="erk")
    # The head's share is more than it has; 1000 are left for the sums 40 and 160.
    assert [masks[name].sum() for name in ("conv", "dense", "head")] == [200, 800, 8]


@pytest.mark.parametrize("seed", range(3))
def test_erk_meets_the_budget_to_half_a_block(seed):
    arrays = nonzero_arrays({"a": (64, 64), "b": (33, 50), "c": (30, 10), "d": (18, 22)}, seed)
    masks = masks_for(arrays, sparsity=0.83, block=(4, 4), allocation="erk")
    wanted = 0.83 * sum(array.size for array in arrays.values())
    assert abs(sum((~mask).sum() for mask in masks.values()) - wanted) <= 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["global", "erk"])
def test_a_compiled_ramp_allocates_as_an_eager_one(kind):
    arrays = nonzero_arrays({"a": (16, 12), "b": (9, 7)}, levels=4)
    plan = plan_for(arrays, sparsity=0.8, block=(2, 2), allocation=kind)

    def shares(tensors, progress):
        def scores_of(target):
            return score_blocks(tensors[target.name], target.grid, "mean", target.name)

        return allocate(plan, local_mapper(scores_of), lambda final: final * progress)

    tensors = {name: tf.constant(array) for name, array in arrays.items()}
    compiled = tf.function(shares, jit_compile=True, autograph=False)
    for progress in tf.constant([0, 0.4, 1], tf.float64):
        eager, traced = shares(tensors, progress), compiled(tensors, progress)
        np.testing.assert_allclose([traced["a"], traced["b"]], [eager["a"], eager["b"]])


@pytest.mark.parametrize(("block", "is_read_once"), [((1, 2), True), ((1, 1), False)])
def test_global_keeps_scores_only_if_they_are_small(block, is_read_once):
    arrays, reads = nonzero_arrays({"a": (128, 64), "b": (128, 64)}), []
    plan = plan_for(arrays, sparsity=0.5, block=block, allocation="global")
    shares = allocate_by_magnitude(plan, lambda name: reads.append(name) or arrays[name])
    assert float(sum(shares.values())) == 1
    assert (reads == ["a", "b"]) == is_read_once


@pytest.mark.parametrize(("copies", "programs"), [(1, 0), (16, 2)])
def test_only_a_shape_that_recurs_is_compiled_and_masks_are_the_same(copies, programs, monkeypatch):
    monkeypatch.setattr(dispatch, "compilations", dispatch.Compilations(limit=512))
    (weights,) = nonzero_arrays({"w": (513, 515)}).values()
    options = {"sparsity": 0.8, "block": (8, 4)}
    masks = masks_for({f"w{n}": weights for n in range(copies)}, **options)
    np.testing.assert_array_equal(masks["w0"], expected_mask(weights, **options))
    assert len(dispatch.compilations) == programs
