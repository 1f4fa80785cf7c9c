"""What holds for all the ops: modes, gradients, types, empty tensors and GPU kernels."""

import doctest
import functools
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import grimp
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from pruner import ops
from tests.ops import oracles
from tests.ops.helpers import (
    assert_gradient_matches_differences,
    assert_same,
    gradient_of,
    needs_cuda_build,
    nodes_without_gpu_kernel,
    random,
    traced,
    with_gradients,
)


class Case(NamedTuple):
    op: Callable
    oracle: Callable
    shapes: list[tuple[int, ...]]
    only_moves_data: bool = True

    def inputs(self, dtype=np.float64):
        return [random(shape, dtype, seed) for seed, shape in enumerate(self.shapes)]


def same_call(name, shape, *arguments, **case):
    op, oracle = getattr(ops, name), getattr(oracles, name)
    return Case(lambda x: op(x, *arguments), lambda x: oracle(x, *arguments), [shape], **case)


def fold(shape, *windows, reduce):
    def call(function):
        return lambda y: function(y, [y.shape[0], *shape[1:]], *windows, reduce=reduce)

    patches = oracles.extract_volume_patches(np.zeros(shape), *windows)
    op, oracle = call(ops.fold_volume_patches), call(oracles.fold_volume_patches)
    return Case(op, oracle, [patches.shape], only_moves_data=False)


VOLUME = (2, 4, 5, 3, 2)
DILATED = ((2, 2, 2), (1, 2, 2), "SAME", (1, 2, 3))
CASES = {
    "tile": Case(lambda x: ops.tile(x, [2, 3, 2]), lambda x: np.tile(x, [2, 3, 2]), [(2, 1, 3)]),
    "tile_axis": Case(lambda x: ops.tile_axis(x, 3, -1), lambda x: np.tile(x, 3), [(2, 3)]),
    "expand_size": Case(
        lambda x: ops.expand_size(x, [-1, 4, 3]), lambda x: np.repeat(x, 4, 1), [(2, 1, 3)]
    ),
    "expand_tensor": same_call("expand_tensor", (2, 3, 2), (2, 3, 2)),
    "kronecker_product": Case(ops.kronecker_product, np.kron, [(2, 3), (3, 2)], False),
    **{
        f"{pooling} pool": same_call("block_pool", (5, 7), (2, 3), pooling, only_moves_data=False)
        for pooling in oracles.POOLINGS
    },
    "dilated patches": same_call("extract_volume_patches", VOLUME, *DILATED),
    "cropped tiles": same_call("extract_volume_patches", VOLUME, (2, 2, 2), (2, 2, 2), "VALID"),
    "dilated mean fold": fold(VOLUME, *DILATED, reduce="mean"),
    "padded tile fold": fold(VOLUME, (3, 2, 2), (3, 2, 2), "SAME", reduce="sum"),
}
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]

every_op = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@functools.cache
def graph_with_gradients(name, known_sizes, xla):
    case = CASES[name]
    inputs = case.inputs(np.float32)
    return traced(with_gradients(case.op), *inputs, known_sizes=known_sizes, xla=xla)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("known_sizes", "xla"),
    [(True, False), (False, False), (False, True)],
    ids=["graph", "graph of unknown sizes", "xla of unknown sizes"],
)
def test_values_and_gradients_are_the_same_in_every_mode(name, known_sizes, xla):
    case, graph = CASES[name], graph_with_gradients(name, known_sizes, xla)
    inputs = [tf.constant(array) for array in case.inputs(np.float32)]
    results = graph(*inputs)
    np.testing.assert_allclose(results[0], case.oracle(*case.inputs()), atol=1e-6)
    eager_results = with_gradients(case.op)(*inputs)
    for result, eager, shape in zip(results, eager_results, graph.output_shapes, strict=True):
        np.testing.assert_allclose(result, eager, rtol=1e-4, atol=1e-6)
        assert shape.rank == eager.ndim
        assert shape.is_fully_defined() or not known_sizes


@pytest.mark.slow
@every_op
def test_first_and_second_gradients_match_finite_differences(case):
    assert_gradient_matches_differences(case.op, *case.inputs())
    assert_gradient_matches_differences(gradient_of(case.op), *case.inputs())


@pytest.mark.slow
@every_op
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_has_dense_gradients(case, dtype):
    halves = [tf.constant(array) for array in case.inputs(dtype)]
    exact = with_gradients(case.op)(*(tf.cast(half, tf.float64) for half in halves))
    for result, expected in zip(with_gradients(case.op)(*halves), exact, strict=True):
        assert isinstance(result, tf.Tensor)
        assert result.dtype == dtype
        tolerance = 0.03 * np.abs(expected).max()
        np.testing.assert_allclose(tf.cast(result, tf.float64), expected, atol=tolerance)


@every_op
def test_a_sparse_upstream_gradient_comes_out_dense(case):
    inputs = [tf.constant(array) for array in case.inputs()]
    sparse = gradient_of(lambda *xs: tf.gather(case.op(*xs), [1]))(*inputs)
    dense = gradient_of(lambda *xs: case.op(*xs)[1])(*inputs)
    for actual, expected in zip(sparse, dense, strict=True):
        assert isinstance(actual, tf.Tensor)
        np.testing.assert_allclose(actual, expected)


@every_op
def test_integer_types(case):
    for dtype in INTEGERS:
        low = 0 if np.iinfo(dtype).min == 0 else -9
        inputs = [np.random.default_rng(0).integers(low, 10, s, dtype) for s in case.shapes]
        assert_same(case.op(*inputs), case.oracle(*inputs))


@every_op
def test_bools_and_strings_pass_where_data_only_moves(case):
    flags = [array > 0 for array in case.inputs()]
    words = [np.where(flag, b"kept", b"removed").astype(object) for flag in flags]
    for inputs in (flags, words):
        tensors = [tf.constant(array) for array in inputs]
        if case.only_moves_data:
            assert_same(case.op(*tensors), case.oracle(*inputs))
        else:
            with pytest.raises(ValueError, match=r"must hold (real )?numbers"):
                case.op(*tensors)
    if case.only_moves_data:
        assert_same(traced(case.op, *flags, xla=True)(*flags), case.oracle(*flags))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_empty_tensors(name):
    case = CASES[name]
    arrays = [array[:0] for array in case.inputs(np.float32)]
    inputs = [tf.constant(array) for array in arrays]
    graphs = [graph_with_gradients(name, False, xla) for xla in (False, True)]
    for run in (with_gradients(case.op), *graphs):
        y, *gradients = run(*inputs)
        assert_same(y, case.oracle(*arrays))
        assert [gradient.shape for gradient in gradients] == [x.shape for x in inputs] * 2


@every_op
def test_an_unknown_rank_is_refused(case):
    specs = [tf.TensorSpec(None)] * len(case.shapes)
    with pytest.raises(ValueError, match=r"the rank of \w+ must be known"):
        tf.function(case.op, autograph=False).get_concrete_function(*specs)


@pytest.mark.slow
def test_a_saved_model_keeps_the_gradients(tmp_path, caplog):
    cases = [CASES[name] for name in ("tile", "max pool", "dilated patches")]
    module = tf.Module()
    module.functions = [
        tf.function(case.op, [tf.TensorSpec([None] * len(case.shapes[0]))], autograph=False)
        for case in cases
    ]
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert "unsaved custom gradients" not in caplog.text
    for case, function in zip(cases, loaded.functions, strict=True):
        x = tf.constant(*case.inputs(np.float32))
        actual, expected = gradient_of(function)(x), gradient_of(case.op)(x)
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@needs_cuda_build
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("known_sizes", [True, False], ids=["known", "unknown"])
def test_every_node_has_a_gpu_kernel(name, known_sizes):
    assert nodes_without_gpu_kernel(graph_with_gradients(name, known_sizes, False)) == []


@needs_cuda_build
def test_run_time_arguments_have_gpu_kernels():
    def tile_every_way(x, counts, volume):
        x = ops.tile_axis(ops.tile(ops.expand_size(x, counts), counts), counts[0], counts[1])
        return ops.fold_volume_patches(x, volume, 2, 1, "VALID")

    def run(x, counts, volume):
        return with_gradients(lambda x: tile_every_way(x, counts, volume))(x)

    sizes = np.ones(5, np.int32)
    assert nodes_without_gpu_kernel(traced(run, tf.ones(sizes), sizes, sizes)) == []


@needs_cuda_build
def test_the_kernel_check_sees_types_and_function_bodies():
    median = tf.function(lambda x: tf.raw_ops.NthElement(input=x, n=1), autograph=False)
    graph = traced(lambda x: tf.tile(tf.cast(median(x), tf.uint32), [2]), tf.ones([2, 3]))
    assert nodes_without_gpu_kernel(graph) == ["NthElement", "Tile"]


@pytest.mark.parametrize(
    "module", [ops.expansion, ops.patches, ops.pooling, ops.sliding, ops.tiling]
)
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted
    assert not results.failed


@pytest.mark.slow
def test_importing_the_ops_leaves_the_rest_of_pruner_alone():
    script = "import sys, pruner.ops; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.split(".")[1] for name in modules if name.startswith("pruner.")} == {"ops"}


def test_only_the_ops_import_their_private_modules():
    graph = grimp.build_graph("pruner", cache_dir=None)
    inside = graph.find_descendants("pruner.ops")
    private = [module for module in inside if module.startswith("pruner.ops._")]
    importers = set().union(*map(graph.find_modules_that_directly_import, private))
    assert importers
    assert importers <= inside
