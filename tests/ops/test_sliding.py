import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pruner import ops
from pruner.ops import _blending, _window_grid, dispatch
from pruner.ops.windows import read_windows
from tests.ops import oracles
from tests.ops.helpers import needs_cuda_build, nodes_without_gpu_kernel, random, trace, traced

KSIZES, STRIDES = (4, 3, 5), (2, 3, 3)
VOLUME = random((2, 7, 2, 9, 1), np.float32)  # 18 windows, and shorter than one along rows.
ANY_SIZE = tf.TensorSpec([None, None, None, None, 1])


def contextual(windows):
    """Two channels that depend on the whole window, so that a wrong place or weight shows."""
    mean = tf.reduce_mean(windows, [1, 2, 3], keepdims=True)
    return tf.concat([windows[:, ::-1, ::-1, ::-1] + 1, windows * mean], -1)


def in_numpy(windows):
    return contextual(np.asarray(windows)).numpy()


def run(model, volume=VOLUME, **options):
    return ops.sliding_window(model, volume, KSIZES, STRIDES, **options)


def assert_blends(actual, model, volume=VOLUME):
    expected = oracles.sliding_window(model, volume, KSIZES, STRIDES)
    np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.fixture
def programs(monkeypatch):
    """Makes every volume count as large, and counts compilations from 0."""
    compilations = dispatch.Compilations(limit=512)
    monkeypatch.setattr(_blending, "SMALLEST_COMPILED", 1)
    monkeypatch.setattr(_blending, "compilations", compilations)
    return compilations


@pytest.fixture
def network():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv3D(2, 3, padding="same"), keras.layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((None, None, None, 1)), *layers])


@st.composite
def problems(draw):
    ksizes = [draw(st.integers(1, 5)) for _ in range(3)]
    strides = [draw(st.integers(1, size)) for size in ksizes]
    lengths = [draw(st.integers(1, k + 2 * s)) for k, s in zip(ksizes, strides, strict=True)]
    volume = random([draw(st.integers(1, 2)), *lengths, draw(st.integers(1, 2))])
    return volume, ksizes, strides, draw(st.sampled_from(["gaussian", "mean"]))


@pytest.mark.slow
@given(problems(), st.integers(1, 5), st.sampled_from([np.asarray, tf.constant]))
def test_matches_a_numpy_loop(problem, batch_size, kind):
    volume, ksizes, strides, blend = problem
    actual = ops.sliding_window(
        contextual, kind(volume), ksizes, strides, blend=blend, batch_size=batch_size
    )
    np.testing.assert_allclose(actual, oracles.sliding_window(contextual, *problem), atol=1e-12)


@pytest.fixture(scope="module")
def graph_for_any_size():
    return trace(lambda volume: run(contextual, volume, batch_size=4), ANY_SIZE)


@pytest.mark.slow
@settings(max_examples=20)
@given(batch=st.integers(1, 2), lengths=st.tuples(*[st.integers(1, 9)] * 3))
def test_one_graph_serves_every_size(graph_for_any_size, batch, lengths):
    volume = random([batch, *lengths, 1], np.float32)
    assert_blends(graph_for_any_size(volume), contextual, volume)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("known_sizes", "xla", "batch_size"), [(True, False, 1), (True, True, 1), (False, True, 4)]
)
def test_in_a_graph(known_sizes, xla, batch_size):
    spec = tf.TensorSpec(VOLUME.shape) if known_sizes else ANY_SIZE
    graph = trace(lambda volume: run(contextual, volume, batch_size=batch_size), spec, xla=xla)
    assert graph.output_shapes.as_list() == [*spec.shape[:4], 2]
    for _ in range(2):  # The first call's sums must not be left for the second.
        assert_blends(graph(VOLUME), contextual)


@pytest.mark.slow
@pytest.mark.parametrize("model", [contextual, in_numpy])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_large_volume_compiles_once(programs, model, batch_size):
    for volume in (VOLUME, tf.constant(-VOLUME)):
        assert_blends(run(model, volume, batch_size=batch_size), contextual, np.asarray(volume))
    assert len(programs) == 1


@pytest.mark.parametrize("model", [contextual, in_numpy])
def test_works_past_the_cap_on_compilations(programs, model):
    programs.limit = 0
    assert_blends(run(model), contextual)
    assert len(programs) == 0


@pytest.mark.parametrize("kind", [_blending.Blender, _blending.CompiledBlender])
def test_a_python_loop_adds_in_place(kind):
    grid = _window_grid.WindowGrid(VOLUME.shape, read_windows("", KSIZES, STRIDES, "VALID", 1), "")
    results = tf.ones([1, *KSIZES, 2])
    blender = kind(grid, tf.TensorSpec.from_tensor(results))
    total, addresses = blender.zeros(), set()
    for index in range(3):
        addresses.add(np.from_dlpack(blender.result(total)).ctypes.data)
        total = blender.add(total, results, 0, index)
    assert len(addresses) == 1


@pytest.mark.parametrize("columns", [96, 97, 120])
def test_a_wide_volume_is_added_in_runs_of_columns(columns):
    volume = random((1, 2, 3, columns, 2), np.float32)
    expected = oracles.sliding_window(contextual, volume, (2, 2, 20), (1, 1, 13))
    actual = ops.sliding_window(contextual, volume, (2, 2, 20), (1, 1, 13))
    np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.slow
def test_one_large_window_in_a_larger_batch():
    def double(volume):
        return ops.sliding_window(lambda windows: windows * 2, volume, 64, 32, batch_size=4)

    for function in (double, tf.function(double, jit_compile=True)):
        np.testing.assert_allclose(function(tf.ones((1, 64, 64, 64, 1))), 2, rtol=1e-6)


@pytest.mark.slow
def test_runs_of_a_graph_at_the_same_time_share_no_sum(programs, tmp_path):
    module = tf.Module()
    module.run = tf.function(lambda x: run(contextual, x), [tf.TensorSpec(VOLUME.shape)])
    tf.saved_model.save(module, tmp_path)
    volumes = [VOLUME * scale for scale in (1, -1, 0.5, 0.25)]
    for graph in (module.run, tf.saved_model.load(tmp_path).run):
        with ThreadPoolExecutor(4) as pool:
            for volume, actual in zip(volumes, list(pool.map(graph, volumes)), strict=True):
                assert_blends(actual, contextual, volume)


@pytest.mark.parametrize("blend", ["gaussian", "mean"])
def test_a_pointwise_model_gives_what_one_call_gives(blend):
    volume = random((1, 70, 64, 61, 1), np.float32)
    actual = ops.sliding_window(tf.sigmoid, volume, 32, [1, 16, 32, 11, 1], blend=blend)
    np.testing.assert_allclose(actual, tf.sigmoid(volume), rtol=1e-6)


@pytest.mark.slow
def test_each_call_runs_the_model_as_it_is_then(network):
    def add_lora():
        network.layers[0].enable_lora(2)
        network.layers[0].lora_kernel_b.assign(tf.ones([2, 2]))

    assert_blends(run(network, batch_size=6), network)
    for change in (
        lambda: network.set_weights([2 * weight for weight in network.get_weights()]),
        lambda: setattr(network.layers[0], "activation", keras.activations.tanh),
        lambda: network.add(keras.layers.Softmax()),
        add_lora,
    ):
        change()
        assert_blends(run(network, batch_size=6), network)


def test_a_model_may_reuse_the_array_that_it_returns():
    buffer = np.empty([1, *KSIZES, 2], np.float32)
    assert_blends(run(lambda windows: np.add(in_numpy(windows), 0, out=buffer)), contextual)


@pytest.mark.slow
def test_a_keras_model_is_not_kept_alive():
    model = keras.Sequential([keras.layers.Dense(2)])
    assert_blends(run(model), model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_models_assertions_hold(programs):
    def model(windows):
        tf.debugging.assert_positive(windows, "not normalised")
        return windows

    with pytest.raises(tf.errors.InvalidArgumentError, match="not normalised"):
        run(model)


@pytest.mark.slow
def test_exports_with_its_model_and_takes_a_loaded_signature(network, tmp_path):
    module = tf.Module()
    module.weights = [weight.value for weight in network.variables]
    module.whole = tf.function(lambda scan: run(network, scan, batch_size=2), [ANY_SIZE])
    window = tf.function(lambda x: {"scores": network(x)}, [tf.TensorSpec([4, *KSIZES, 1])])
    tf.saved_model.save(module, tmp_path, signatures=window)
    loaded = tf.saved_model.load(tmp_path)
    for scan in (VOLUME, -VOLUME):
        assert_blends(loaded.whole(scan), network, scan)
    signature = loaded.signatures["serving_default"]
    assert_blends(run(signature, batch_size=4)["scores"], network)
    graph = trace(lambda scan: run(signature, scan, batch_size=4), ANY_SIZE)
    assert_blends(graph(VOLUME)["scores"], network)


def test_the_model_sees_full_batches_and_no_more_of_them_than_needed():
    shapes = []
    run(lambda windows: shapes.append(windows.shape) or windows, batch_size=4)
    assert shapes == [(4, *KSIZES, 1)] * 5


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "compiled", "graph"])
def test_lists_and_dicts_of_outputs(way, request):
    def model(windows):
        return {"scores": contextual(windows), "more": [windows > 0, tf.cast(windows, tf.float16)]}

    if way == "compiled":
        request.getfixturevalue("programs")
    actual = trace(lambda x: run(model, x), ANY_SIZE)(VOLUME) if way == "graph" else run(model)
    assert_blends(actual["scores"], contextual)
    votes, halves = actual["more"]
    assert (votes.dtype, halves.dtype) == (tf.float32, tf.float16)
    np.testing.assert_allclose(votes, VOLUME > 0, atol=1e-6)
    np.testing.assert_array_equal(halves, VOLUME.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_corners_keep_their_value_in_half_precision(dtype):
    volume = random((1, 40, 32, 33, 1), dtype)
    actual = ops.sliding_window(tf.identity, volume, 32, 16)
    np.testing.assert_array_equal(actual.numpy(), volume, strict=True)


def test_a_value_that_is_not_finite_stays_in_its_voxel():
    volume = VOLUME.copy()
    volume[-1, -1, -1, -1] = np.inf
    np.testing.assert_allclose(run(tf.identity, volume, batch_size=4), volume, atol=1e-6)


@pytest.mark.parametrize("large", [False, True])
def test_a_scan_as_a_file_stores_it(large, request, tmp_path):
    if large:
        request.getfixturevalue("programs")
    values = (VOLUME * 1000).astype(np.int16)
    np.save(tmp_path / "scan.npy", np.asfortranarray(values.astype(">i2")))
    actual = run(tf.identity, np.load(tmp_path / "scan.npy", mmap_mode="r"))
    np.testing.assert_allclose(actual, values, rtol=1e-6)


@pytest.mark.parametrize("shape", [(0, 7, 2, 9, 1), (2, 7, 0, 9, 1)])
def test_an_empty_volume(shape, graph_for_any_size):
    volume = np.zeros(shape, np.float32)
    known = traced(lambda x: run(contextual, x), volume, known_sizes=True)
    for actual in (run(contextual, volume), known(volume), graph_for_any_size(volume)):
        assert actual.shape == (*shape[:4], 2)


def test_a_tape_finds_no_gradient(programs):
    scale, volume = tf.Variable(2.0), tf.constant(VOLUME)
    with tf.GradientTape() as tape:
        tape.watch(volume)
        results = [run(lambda x: x * scale, volume), run(lambda x: tf.sin(x) * scale, volume)]
    assert tape.gradient(results, [scale, volume]) == [None, None]


@needs_cuda_build
def test_every_node_has_a_gpu_kernel(graph_for_any_size):
    assert nodes_without_gpu_kernel(graph_for_any_size) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": 5}, r"strides \[5, 5, 5\] would leave gaps"),
        ({"ksizes": (4, 4)}, "ksizes must be one size, three, or five"),
        ({"ksizes": 2**20}, "too large to index"),
        ({"blend": "constant"}, "blend must be 'gaussian' or 'mean'"),
        ({"batch_size": 0}, "batch_size must be a constant of at least 1"),
        ({"batch_size": 1.5}, "batch_size must be one integer"),
        ({"volume": VOLUME[0]}, "a volume has the 5 axes"),
        ({"model": "model.keras"}, "model must be a Keras model"),
        ({"model": lambda x: x[:, ::2]}, r"\[1, 4, 4, 4, 1\] it returned shape \[1, 2, 4, 4, 1\]"),
        ({"model": lambda x: x[..., 0]}, "may change only the number of channels"),
        ({"model": lambda x: None}, "must return a tensor"),
        ({"model": lambda x: tf.complex(x, x)}, "must return real numbers"),
    ],
)
def test_bad_arguments(change, message, programs):
    arguments = {"model": tf.identity, "volume": VOLUME, "ksizes": 4, "strides": 2} | change
    with pytest.raises(ValueError, match=message):
        ops.sliding_window(**arguments)
    with pytest.raises(ValueError, match=message):
        trace(lambda: ops.sliding_window(**arguments))


def test_outputs_that_change_between_batches_are_refused():
    channels = iter(range(1, 99))
    with pytest.raises(ValueError, match="changed shape or type between batches"):
        run(lambda x: np.repeat(x, next(channels), -1))


def test_a_numpy_function_in_a_graph_needs_its_channels_stated():
    def model(windows):
        return tf.numpy_function(in_numpy, [windows], tf.float32)

    with pytest.raises(ValueError, match=r"set it with tf\.ensure_shape"):
        trace(lambda x: run(model, x), ANY_SIZE)
    stated = trace(
        lambda x: run(lambda w: tf.ensure_shape(model(w), [None] * 4 + [2]), x), ANY_SIZE
    )
    assert_blends(stated(VOLUME), contextual)
