"""Ways to call an op, and to check its gradients and its kernels."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels


def random(shape, dtype=np.float64, seed=0):
    """Values that differ enough for a finite difference to leave a maximum where it is."""
    size = int(np.prod(shape))
    values = (np.random.default_rng(seed).permutation(size) - size / 2 + 0.25) / max(size, 1)
    return values.reshape(shape).astype(dtype)


def traced(function, *arrays, known_sizes=False, xla=False):
    """`function` as a graph for arguments of these types and ranks."""
    tensors = map(tf.convert_to_tensor, arrays)
    specs = [tf.TensorSpec(t.shape if known_sizes else [None] * t.ndim, t.dtype) for t in tensors]
    return trace(function, *specs, xla=xla)


def trace(function, *specs, xla=False):
    wrapped = tf.function(lambda *args: function(*args), jit_compile=xla, autograph=False)
    return wrapped.get_concrete_function(*specs)


def static_shape(function, *specs):
    return trace(function, *specs).output_shapes.as_list()


def gradient_of(function):
    """The gradient of a sum of cubes, which leaves even a linear op a second gradient."""

    def gradient(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = sum(tf.reduce_sum(y * y * y) for y in tf.nest.flatten(function(*inputs)))
        return tape.gradient(loss, list(inputs))

    return gradient


def with_gradients(function):
    """Return the output, then the first gradients, then the second."""

    def run(*inputs):
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                y = function(*inputs)
                cubes = y * y * y
            first = inner.gradient(cubes, list(inputs))
            squares = [gradient * gradient for gradient in first]
        return [y, *first, *outer.gradient(squares, list(inputs))]

    return run


def assert_gradient_matches_differences(function, *arrays, step=1e-6):
    """Compare slopes along one random direction, which any wrong entry would change."""
    rng = np.random.default_rng(1)
    directions = [rng.normal(size=array.shape) for array in arrays]

    def loss(distance):
        moved = [tf.constant(a + distance * d) for a, d in zip(arrays, directions, strict=True)]
        return sum(np.sum(y.numpy() ** 3) for y in tf.nest.flatten(function(*moved)))

    gradients = gradient_of(function)(*map(tf.constant, arrays))
    assert all(isinstance(gradient, tf.Tensor) for gradient in gradients)
    slope = sum(np.sum(g.numpy() * d) for g, d in zip(gradients, directions, strict=True))
    np.testing.assert_allclose(slope, (loss(step) - loss(-step)) / (2 * step), 1e-5, 1e-7)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


def nodes_without_gpu_kernel(function):
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
    return sorted({node.op for node in nodes if not has_gpu_kernel(node)})


def has_gpu_kernel(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        types = [value.type] if value.HasField("type") else value.list.type
        return set(types) <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in registered_kernels(node.op)
    )


@functools.cache
def registered_kernels(op):
    return kernels.get_registered_kernels_for_op(op).kernel


needs_cuda_build = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels to look up"
)
