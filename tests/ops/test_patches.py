import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

from pruner.ops import extract_volume_patches as extract
from pruner.ops import fold_volume_patches as fold
from tests.ops import oracles
from tests.ops.helpers import (
    assert_gradient_matches_differences,
    assert_same,
    gradient_of,
    random,
    static_shape,
    trace,
    traced,
    with_gradients,
)


def three(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@st.composite
def slidings(draw, largest_rate=3):
    """A volume's shape, then `ksizes`, `strides`, `padding` and `rates` that fit it."""
    ksizes, padding = draw(three(1, 3)), draw(st.sampled_from(["SAME", "VALID"]))
    strides, rates = draw(three(1, 5)), draw(three(1, largest_rate))
    if draw(st.integers(0, 3)) == 0:
        strides, rates = ksizes, (1, 1, 1)
    least = [
        1 if padding == "SAME" else (k - 1) * r + 1 for k, r in zip(ksizes, rates, strict=True)
    ]
    lengths = np.add(least, draw(three(0, 5))).tolist()
    shape = (draw(st.integers(1, 2)), *lengths, draw(st.integers(1, 2)))
    return shape, ksizes, strides, padding, rates


STRIDED_AND_DILATED = [
    ((1, 7, 8, 9, 2), (2, 3, 2), (2, 2, 3), padding, (3, 2, 2)) for padding in ("SAME", "VALID")
]


@given(slidings(largest_rate=1))
@example(((1, 8, 8, 8, 1), (1, 2, 3), (4, 4, 8), "SAME", (1, 1, 1)))
def test_undilated_patches_match_tensorflow(sliding):
    shape, ksizes, strides, padding, _ = sliding
    x, ksizes, strides = random(shape), [1, *ksizes, 1], [1, *strides, 1]
    expected = tf.extract_volume_patches(x, ksizes, strides, padding)
    assert_same(extract(x, ksizes, strides, padding), expected.numpy())


@pytest.mark.slow
@given(slidings())
@example(((2, 3, 4, 12, 2), (2, 2, 4), (1, 2, 2), "VALID", (1, 1, 1)))
@example(STRIDED_AND_DILATED[0])
@example(STRIDED_AND_DILATED[1])
def test_patches_match_a_loop(sliding):
    shape, *windows = sliding
    x = random(shape)
    assert_same(extract(x, *windows), oracles.extract_volume_patches(x, *windows))
    assert_gradient_matches_differences(lambda x: extract(x, *windows), x)


@pytest.mark.slow
@given(slidings(), st.sampled_from(["sum", "mean"]))
@example(STRIDED_AND_DILATED[0], "mean")
@example(STRIDED_AND_DILATED[1], "sum")
def test_folding_matches_a_loop(sliding, reduce):
    shape, *windows = sliding
    patches = random(extract(np.zeros(shape), *windows).shape)
    expected = oracles.fold_volume_patches(patches, shape, *windows, reduce)
    np.testing.assert_allclose(fold(patches, shape, *windows, reduce), expected, atol=1e-12)
    assert_gradient_matches_differences(lambda y: fold(y, shape, *windows, reduce), patches)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    "windows",
    [
        ((2, 1, 3), (5, 4, 2), "SAME", (1, 1, 1)),
        ((2, 2, 2), (2, 1, 2), "VALID", (2, 1, 2)),
        ((2, 3, 2), (2, 3, 2), "SAME", (1, 1, 1)),
        ((2, 3, 2), (2, 3, 2), "VALID", (1, 1, 1)),
    ],
)
def test_one_graph_serves_every_size(windows, xla):
    def round_trip(x):
        patches = extract(x, *windows)
        return patches, fold(patches, tf.shape(x), *windows)

    graph = traced(round_trip, random([1] * 5), xla=xla)
    for shape in [(1, 5, 4, 7, 2), (2, 3, 7, 4, 1), (1, 0, 3, 3, 1)]:
        patches, volume = graph(x := random(shape))
        expected = oracles.extract_volume_patches(x, *windows)
        assert_same(patches, expected)
        np.testing.assert_allclose(volume, oracles.fold_volume_patches(expected, shape, *windows))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize(("padding", "rates"), [("VALID", 1), ("SAME", (2, 1, 3))])
def test_the_compiled_gradient_of_large_patches_is_the_general_one(mode, padding, rates):
    run = with_gradients(lambda x: extract(x, (2, 3, 4), 1, padding, rates))
    x = tf.constant(random([2, 15, 16, 17, 3]))
    general = traced(run, x)
    special = traced(run, x, known_sizes=True, xla=mode == "xla")
    assert "overlap_add" not in str(general.graph.as_graph_def())
    assert "overlap_add" in str(special.graph.as_graph_def())
    for actual, expected in zip((run if mode == "eager" else special)(x), general(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_dilated_planes_match_image_patches():
    x = random([2, 1, 9, 8, 3])
    image = tf.image.extract_patches(x[:, 0], [1, 3, 2, 1], [1, 1, 1, 1], [1, 2, 3, 1], "SAME")
    assert_same(extract(x, [1, 3, 2], 1, "SAME", [1, 2, 3])[:, 0], image.numpy())


@pytest.mark.slow
def test_a_real_sized_volume_survives_the_round_trip():
    x = np.random.default_rng(0).standard_normal([1, 256, 256, 256, 1], np.float32)
    patches = extract(x, 64, 48, "VALID")
    assert patches.shape == [1, 5, 5, 5, 64**3]
    assert np.abs(fold(patches, x.shape, 64, 48, "VALID", reduce="mean") - x).max() < 1e-6


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.float16])
def test_means_of_narrow_types_do_not_overflow(dtype):
    limits = np.finfo(dtype) if dtype == np.float16 else np.iinfo(dtype)
    x = np.where(random([1, 5, 5, 5, 1]) > 0, limits.max, limits.min).astype(dtype)
    assert_same(fold(extract(x, 3, 1, "SAME"), x.shape, 3, 1, "SAME", reduce="mean"), x)


def test_a_bfloat16_gradient_counts_past_256():
    x = tf.ones([1, 1, 1, 1023, 1], tf.bfloat16)
    with tf.GradientTape() as tape:
        tape.watch(x)
        patches = extract(x, [1, 1, 512], 1, "VALID")
    assert float(tf.reduce_max(tape.gradient(patches, x))) == 512


def test_nan_stays_in_its_own_voxel():
    x = np.ones([1, 4, 4, 4, 1])
    x[0, 0, 0, 0] = np.nan
    assert_same(fold(extract(x, 3, 1, "SAME"), x.shape, 3, 1, "SAME", reduce="mean"), x)


@pytest.mark.slow
def test_static_shapes():
    def round_trip(x):
        return fold(extract(x, 3, 2, "VALID"), tf.shape(x), 3, 2, "VALID")

    volume = tf.TensorSpec([None, 9, None, 5, 2])
    assert static_shape(lambda x: extract(x, 3, 2, "VALID"), volume) == [None, 4, None, 2, 54]
    assert static_shape(round_trip, volume) == volume.shape
    assert trace(gradient_of(round_trip), volume).output_shapes[0] == volume.shape
    patches, shape = tf.TensorSpec([3, None, None, None, 54]), tf.TensorSpec([5], tf.int32)
    folded = static_shape(lambda y, shape: fold(y, shape, 3, 2, "SAME"), patches, shape)
    assert folded == [3, None, None, None, 2]


def test_the_graph_does_not_grow_with_the_window():
    def nodes(size):
        op = gradient_of(lambda x: extract(x, size, 1, "SAME"))
        return len(trace(op, tf.TensorSpec([1, 64, 64, 64, 1])).graph.get_operations())

    assert nodes(32) == nodes(4)  # Smaller windows have a gradient of their own.


@pytest.mark.parametrize(
    ("shape", "windows"),
    [
        ([1, 4, 4, 4, 1], (3, 1, "SAME", 10**9)),
        ([1, 300, 300, 1, 1], ([1, 1, 5000], [300, 300, 1], "SAME")),
        ([1, 100, 100, 100, 1], ([2, 2, 50], 1, "VALID", [99, 99, 1])),
        ([1, 1, 1, 1, 1], ([1, 1, 9000], [1, 1, 9000], "SAME")),
        ([0, 500, 500, 500, 1], (100, 1, "SAME")),
        ([1, 500, 500, 500, 0], (100, 1, "SAME")),
    ],
)
def test_no_intermediate_outgrows_input_and_output(shape, windows):
    graph = trace(lambda x: extract(x, *windows), tf.TensorSpec(shape))
    tensors = [tensor for node in graph.graph.get_operations() for tensor in node.outputs]
    largest = max(tensor.shape.num_elements() for tensor in tensors)
    assert largest <= 8 * (np.prod(shape) + graph.output_shapes.num_elements() + 1)


def test_an_enormous_rate_reads_only_the_centre():
    x = random([1, 2, 2, 2, 1])
    expected = np.zeros([1, 2, 2, 2, 27])
    expected[..., 13:14] = x
    assert_same(extract(x, 3, 1, "SAME", 2**31 - 1), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones([4, 4, 4, 1])}, r"5 axes .* got shape \[4, 4, 4, 1\]"),
        ({"ksizes": 0}, "extract_volume_patches: ksizes must be from 1"),
        ({"strides": [1, -1, 1]}, "strides must be from 1"),
        ({"rates": 2**31}, "rates must be from 1"),
        ({"ksizes": [2, 2]}, "ksizes must be one size, three, or five"),
        ({"strides": [2, 1, 1, 1, 1]}, "five with 1 at both ends"),
        ({"ksizes": 2.5}, "ksizes must be constant integers"),
        ({"padding": "same"}, "padding must be 'SAME' or 'VALID', got 'same'"),
        ({"rates": 4}, r"span \[5, 5, 5\] voxels, which do not fit in shape \[1, 4, 4, 4, 1\]"),
        ({"ksizes": 2**20, "padding": "SAME"}, "too large to index"),
    ],
)
def test_bad_arguments_to_extract(arguments, message):
    good = {"x": np.ones([1, 4, 4, 4, 1]), "ksizes": 2, "strides": 1, "padding": "VALID"}
    with pytest.raises(ValueError, match=message):
        extract(**good | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patches": np.ones([27, 8])}, "fold_volume_patches: patches must have 5 axes"),
        ({"output_shape": [4, 4, 4]}, "output_shape needs one integer for each of a volume's 5"),
        ({"output_shape": [1, None, 4, 4, 1]}, "each of output_shape must be one integer"),
        ({"output_shape": [1, -4, 4, 4, 1]}, "output_shape must not be negative"),
        ({"output_shape": [1, 4, 4, 5, 1]}, r"got \[1, 3, 3, 3, 8\] .* gives \[1, 3, 3, 4, 8\]"),
        ({"output_shape": [1, *[2**30] * 3, 1]}, "too large to index"),
        ({"reduce": "max"}, "reduce must be 'sum' or 'mean'"),
    ],
)
def test_bad_arguments_to_fold(arguments, message):
    good = {"patches": np.ones([1, 3, 3, 3, 8]), "output_shape": [1, 4, 4, 4, 1]}
    with pytest.raises(ValueError, match=message):
        fold(**good | arguments, ksizes=2, strides=1, padding="VALID")


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    ("op", "node"),
    [
        (lambda x: extract(x, 9, 1, "VALID"), "ksizes_must_fit"),
        (lambda x: extract(x, 2**16, 1, "SAME"), "small_enough_to_index"),
        (lambda x: fold(x, tf.shape(x) * [1, 2, 1, 1, 1], 1, 1, "SAME"), "must_have_the_shape"),
        (lambda x: fold(x, tf.shape(x) * [1, *[2**28] * 3, 1], 1, 2**28, "SAME"), "small_enough"),
    ],
)
def test_bad_sizes_at_run_time(op, node, xla):
    x = tf.ones([1, 2, 2, 2, 1])
    with pytest.raises(tf.errors.InvalidArgumentError, match=node):
        traced(op, x, xla=xla)(x)
