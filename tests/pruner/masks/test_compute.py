import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pruner import PrunerError, compute_mask
from pruner.masks import host, lowest_kept, score_blocks, zero_blocks
from pruner.masks.arrays import as_tensor, on_host
from pruner.weights.layout import Grid
from tests.mask_oracle import canonical_indices, expected_mask

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def modes(function):
    graph = tf.function(function, autograph=False)
    return function, graph, tf.function(function, jit_compile=True, autograph=False)


@st.composite
def cases(draw):
    layout = draw(st.sampled_from(["io", "oi", "sio", "ssio", "oiss", "ssoi", "ioo", "iio", "oio"]))
    shape = [draw(st.integers(1, 2 if letter == "s" else 9)) for letter in layout]
    weights = normal(shape, seed=draw(st.integers(0, 999)))
    dtype, pooling = draw(st.sampled_from(FLOATS)), draw(st.sampled_from(["mean", "max", "l2"]))
    if dtype != np.float64 and draw(st.booleans()):
        weights = weights.round()  # many ties
    share = st.sampled_from([0, 0.1, 0.25, 0.5, 0.8, 1])
    amount = draw(
        st.fixed_dictionaries({"sparsity": share, "balanced": st.booleans()})
        | st.fixed_dictionaries({"threshold": share})
        | st.fixed_dictionaries({"pattern": st.sampled_from(["2:4", "1:2", "1:3", "3:3"])})
    )
    block = draw(st.tuples(*[st.sampled_from([1, 2, 3, 4, 20, -1])] * 2))
    return weights.astype(dtype), dict(amount, block=block, pooling=pooling, layout=layout)


@pytest.mark.slow
@settings(max_examples=200)
@given(cases())
def test_matches_a_plain_loop(case):
    weights, options = case
    np.testing.assert_array_equal(
        compute_mask(weights, **options), expected_mask(weights, **options), strict=True
    )


@pytest.mark.parametrize(
    ("weights", "options", "expected"),
    [
        ([[1, 1, 1, 100, 1, 1]], {"sparsity": 0.5, "block": (1, 4)}, [[1, 1, 1, 1, 0, 0]]),
        ([[1, 1, 1, 1, 2, 2]], {"sparsity": 0.5, "block": (1, 4)}, [[0, 0, 0, 0, 1, 1]]),
        ([[1, 1], [1, 1]], {"sparsity": 0.5}, [[0, 0], [1, 1]]),
        ([[1, 1], [1, 1]], {"sparsity": 0.5, "layout": "oi"}, [[0, 1], [0, 1]]),
        ([[1, 2, 3, 4, 5]], {"sparsity": 0.5}, [[0, 0, 1, 1, 1]]),
        ([[1, 2, 3]], {"sparsity": 0.5}, [[0, 0, 1]]),
        ([[1, 8], [2, 9]], {"sparsity": 0.5, "balanced": True}, [[0, 0], [1, 1]]),
        ([[4, 1, 3, 2, 0, 0, 0]], {"pattern": "2:4", "layout": "oi"}, [[1, 0, 1, 0, 0, 1, 1]]),
        ([[[1, 5]], [[2, 0]]], {"sparsity": 0.5, "block": (-1, 1)}, [[[0, 1]], [[0, 1]]]),
    ],
)
def test_literal_cases(weights, options, expected):
    assert compute_mask(weights, **options).numpy().astype(int).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("pooling", ["mean", "max", "l2"])
def test_a_block_of_equal_values_passes_that_threshold(dtype, pooling):
    for value in (0.7, 0.1, 1e-30, 3e30):
        weights = np.full((7, 11), value, dtype)
        assert np.all(compute_mask(weights, threshold=value, block=(3, 3), pooling=pooling))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("pooling", ["mean", "l2"])
def test_scores_have_the_same_bits_in_every_mode_and_layout(dtype, pooling):
    weights = normal((301, 200), dtype)

    def scorer(shape, layout):
        return lambda w: score_blocks(w, Grid.over(shape, layout, (5, 3)), pooling, "w")

    results = [score(tf.constant(weights)) for score in modes(scorer(weights.shape, "io"))]
    results.append(scorer(weights.T.shape, "oi")(tf.constant(weights.T)))
    assert len({result.numpy().tobytes() for result in results}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.7, "block": (2, 3)},
        {"sparsity": 0.7, "block": (2, 1), "balanced": True, "pooling": "max"},
        {"pattern": "2:4"},
        {"threshold": 1.0},
    ],
)
def test_graphs_select_the_same_blocks(options):
    weights = normal((3, 13, 10)).round()
    for function in modes(lambda w: compute_mask(w, **options)):
        np.testing.assert_array_equal(
            function(tf.constant(weights)), expected_mask(weights, **options)
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.9},
        {"sparsity": 0.7, "balanced": True},
        {"pattern": "2:4"},
        {"threshold": 1.0001},
    ],
)
def test_single_half_precision_weights_are_chosen_as_in_float32(dtype, options):
    weights = normal((40_000, 2), dtype)  # more to a column than 16 bits can count
    weights[:2] = 1
    expected = expected_mask(weights, **options)
    for function in modes(lambda w: compute_mask(w, **options)):
        np.testing.assert_array_equal(function(tf.constant(weights)), expected)


def test_a_call_repeated_until_it_is_traced_keeps_its_result():
    for rows in range(5, 17):
        weights = normal((rows, 7), seed=rows)
        for options in ({"sparsity": 0.5, "balanced": True}, {"pattern": "2:4"}):
            options |= {"block": (2, 2), "layout": "oi"}
            np.testing.assert_array_equal(
                compute_mask(weights, **options), expected_mask(weights, **options)
            )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_large_weight_is_compiled_and_left_unchanged(dtype):
    weights = normal((600, 513), dtype)[1:]  # neither aligned nor a whole number of blocks
    before = weights.tobytes()
    options = {"sparsity": 0.8, "block": (8, 4), "layout": "oi"}
    np.testing.assert_array_equal(
        compute_mask(weights, **options), expected_mask(weights, **options)
    )
    assert weights.tobytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("sparsity", [1e-5, 0.3, 0.5, 0.5001, 0.69, 0.9999, 1])
@pytest.mark.parametrize("kind", ["distinct", "half zeros", "few values", "equal"])
def test_sampled_selection_is_a_stable_sort(kind, sparsity):
    scores = np.abs(normal(300_000))
    scores = {
        "distinct": scores,
        "half zeros": scores * (np.arange(scores.size) % 2 == 0),
        "few values": scores.round(1),
        "equal": np.ones_like(scores),
    }[kind]
    expected = np.ones(scores.size, bool)
    expected[np.argsort(scores, stable=True)[: round(sparsity * scores.size)]] = False
    kept, lowest, highest = host.remove_lowest(scores, sparsity)
    np.testing.assert_array_equal(kept, expected)
    assert lowest == host.lowest_kept(scores, expected) == scores[expected].min(initial=np.inf)
    assert highest == scores.max()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["sio", "ois"])
def test_single_weights_of_a_large_tensor_go_in_the_order_of_a_stable_sort(dtype, layout):
    weights = normal((50, 60, 70)).round(2).astype(dtype)  # The cutoff falls among ties.
    order = canonical_indices(weights.shape, layout).ravel()
    order = order[np.argsort(np.abs(weights.astype(float)).ravel()[order], stable=True)]
    for sparsity in (0, 0.001, 0.8, 1):
        expected = np.ones(weights.size, bool)
        expected[order[: round(sparsity * weights.size)]] = False
        mask = compute_mask(weights, sparsity=sparsity, layout=layout)
        np.testing.assert_array_equal(mask, expected.reshape(weights.shape), strict=True)


def test_selection_survives_a_misleading_sample(monkeypatch):
    monkeypatch.setattr(host, "_MARGIN", 0)
    scores = np.random.default_rng(1).permutation(300_000).astype(np.float32)
    np.testing.assert_array_equal(host.remove_lowest(scores, 0.5).kept, scores >= 150_000)


@pytest.mark.parametrize("dtype", FLOATS)
def test_lowest_kept_score_in_every_mode(dtype):
    scores = tf.constant(np.array([1, 3, 2], dtype))
    for function in modes(lowest_kept):
        assert float(function(scores, tf.constant([False, True, True]))) == 2
        assert float(function(scores, tf.zeros(3, tf.bool))) == np.inf


@pytest.mark.parametrize("dtype", FLOATS)
def test_removed_weights_are_positive_zero_and_kept_ones_keep_their_bits(dtype):
    row = np.array([-0.0, ml_dtypes.finfo(dtype).smallest_subnormal, -1.5, 3], dtype)
    weights = np.tile(row, (512, 128))
    kept = tf.constant([[[False], [True]]])
    result = on_host(zero_blocks(kept, as_tensor(weights), Grid.over((512, 512), None, (256, -1))))
    assert result.dtype == dtype
    assert result.tobytes() == bytes(weights.nbytes // 2) + weights[256:].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("pooling", ["mean", "max", "l2"])
@pytest.mark.parametrize(("size", "dtype"), [(8, np.float16), (512, np.float32), (512, np.float64)])
def test_nan_or_infinity_is_an_error(bad, pooling, size, dtype):
    for at in ((0, 0), (5, 2), (-1, -1)):
        weights = normal((size, size), dtype)
        weights[at] = bad
        with pytest.raises(PrunerError, match="weights holds NaN or infinity"):
            compute_mask(weights, sparsity=0.5, block=(2, 2), pooling=pooling)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_or_infinity_is_an_error_among_single_weights(bad, dtype):
    for size in (8, 512):
        weights = normal((size, size), dtype)
        weights[5, 2] = bad
        with pytest.raises(PrunerError, match="weights holds NaN or infinity"):
            compute_mask(weights, sparsity=0.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="weights holds NaN or infinity"):
        tf.function(lambda w: compute_mask(w, sparsity=0.5))(weights)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {}, "one of sparsity, threshold and pattern"),
        ((4, 4), {"sparsity": 0.5, "pattern": "2:4"}, "exclude each other"),
        ((4, 4), {"threshold": 1, "balanced": True}, "cannot be balanced"),
        ((4, 4), {"sparsity": 0.5, "layout": "sio"}, "a letter for each axis"),
        ((4,), {"sparsity": 0.5}, "no inputs and outputs"),
        ((0, 4), {"sparsity": 0.5}, "no inputs and outputs"),
        ((1,) * 6, {"sparsity": 0.5}, "no default layout"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(PrunerError, match=message):
        compute_mask(np.ones(shape), **options)


def test_a_group_longer_than_the_inputs_is_not_padded(monkeypatch):
    padded, pad = [], tf.pad
    monkeypatch.setattr(tf, "pad", lambda *a, **k: padded.append(pad(*a, **k)) or padded[-1])
    mask = compute_mask([[1.0, 6.0], [3.0, 5.0], [2.0, 4.0]], pattern="2:256")
    assert mask.numpy().tolist() == [[False, True], [True, True], [True, False]]
    assert all(x.shape[1] != 256 for x in padded)
