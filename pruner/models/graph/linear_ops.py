"""Finds the linear ops of a graph that has no Keras layers to go by, as in a SavedModel."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from pruner.data.runnable import Inputs
from pruner.models.graph.graph import Graph, Subgraph
from pruner.models.graph.inlining import CONVOLUTIONS, uncompiled
from pruner.models.graph.products import MATMULS, MatrixProduct, projection
from pruner.models.graph.sequential_pass import GraphLinearOp
from pruner.models.graph.views import (
    RESHAPES,
    VIEWS,
    ObstacleError,
    consumers_of,
    flattened,
    long_axes,
    moved_axes,
    only_consumer,
    source_of,
    stored_axes,
)
from pruner.models.linear import Convolution, LinearForm, Projection
from pruner.models.protocol import UNREACHED, LinearOp


def find_linear_ops(
    graph: Graph, kernels: Collection[str], sample: Inputs
) -> tuple[list[GraphLinearOp], dict[str, str]]:
    """Return the linear ops of `kernels` in the graph's order, and why other kernels have none.

    `sample` is a batch on which to evaluate the arguments of dilated convolutions.
    """
    finder, graph_ops, obstacles = _LinearOpFinder(graph, sample), [], {}
    for name in kernels:
        try:
            graph_ops.append(finder.find(name))
        except ObstacleError as obstacle:
            obstacles[name] = str(obstacle)
    return sorted(
        graph_ops, key=lambda graph_op: finder.first_use[graph_op.linear_op.kernel]
    ), obstacles


class _LinearOpFinder:
    def __init__(self, graph: Graph, sample: Inputs) -> None:
        self._graph, self._sample = graph, sample
        self._order = {op: n for n, op in enumerate(graph.function.graph.get_operations())}
        self._name_of = {graph.weight(name).op: name for name in graph.variables}
        self.first_use: dict[str, int] = {}

    def find(self, name: str) -> GraphLinearOp:
        """Describe how the graph applies the kernel `name`, or raise `ObstacleError`."""
        consumers = (
            list(consumers_of(self._graph.weight(name))) if name in self._graph.variables else []
        )
        if not consumers:
            raise ObstacleError(UNREACHED)
        self.first_use[name] = min(self._order[op] for op, _ in consumers)
        shape = tuple(self._graph.variables[name].shape)
        products = [self._product(op, kernel, shape) for op, kernel in consumers]
        form = products[0].form
        if any(_comparison_key(product.form) != _comparison_key(form) for product in products):
            raise ObstacleError("it is applied in different ways")
        biases, outputs = zip(*map(self._bias_and_output, products), strict=True)
        bias = biases[0] if len(set(biases)) == 1 else None
        if bias and len(list(consumers_of(self._graph.weight(bias)))) != len(products):
            bias = None  # Refitting it would also change the other ops that read it.
        output = outputs[0] if len(products) == 1 else None
        return GraphLinearOp(
            LinearOp(name, bias, form),
            [product.input for product in products],
            output,
            masks=[None] * len(products),
            products=[product.output for product in products],
        )

    def _product(
        self, op: tf.Operation, kernel: tf.Tensor, shape: tuple[int, ...]
    ) -> MatrixProduct:
        kind = uncompiled(op).type
        if kind not in (*MATMULS, "Einsum", *CONVOLUTIONS):
            in_function = kind.removeprefix("Stateless") in ("While", "If", "Case")
            raise ObstacleError(
                "it is used in a loop or a branch" if in_function else f"it is used by {kind}"
            )
        others = [x for x in op.inputs if x is not kernel]
        if len(others) != 1 or source_of(others[0]).op in self._name_of:
            raise ObstacleError("it is multiplied by another weight")
        axes = stored_axes(kernel, shape)
        if kind not in CONVOLUTIONS:
            return projection(op, others[0], kernel, axes, shape)
        if kernel is not op.inputs[1] or flattened(axes) != long_axes(shape):
            raise ObstacleError("it is rearranged before it is applied")
        return self._convolution(op)

    def _convolution(self, op: tf.Operation) -> MatrixProduct:
        (x, kernel), y, inner = op.inputs, op.outputs[0], uncompiled(op)
        last = inner.get_attr("data_format").endswith(b"C")
        space, channel = (slice(1, -1), -1) if last else (slice(2, None), 1)
        *window, depth, _ = kernel.shape
        if x.shape.rank is None or x.shape[channel] is None:
            raise ObstacleError("the number of its input's channels is not known")
        strides, rates = (tuple(inner.get_attr(key)[space]) for key in ("strides", "dilations"))
        padding = inner.get_attr("padding").decode().lower()
        if padding == "explicit":
            margins = inner.get_attr("explicit_paddings")
            padding = tuple(zip(margins[::2], margins[1::2], strict=True))[space]
        groups, features = x.shape[channel] // depth, depth * math.prod(window)
        form = Convolution(groups, features, tuple(window), strides, rates, padding, last)
        axis = -1 if last else 1 - x.shape.rank
        return self._dilated(MatrixProduct(form, x, y, (axis,)), form)

    def _dilated(self, product: MatrixProduct, form: Convolution) -> MatrixProduct:
        """Recognise `SpaceToBatchND`, a convolution and `BatchToSpaceND` as one dilated op.

        TensorFlow computes a dilated convolution in that way. The inner convolution's input has
        extra padding, which must not count as samples.
        """
        x, y = product.input, product.output
        if x.op.type == "ExpandDims" and (squeeze := only_consumer(y, "Squeeze")):  # A Conv1D.
            x, y = x.op.inputs[0], squeeze.outputs[0]
            form = replace(form, window=form.window[1:], strides=form.strides[1:])
        if x.op.type != "SpaceToBatchND":
            return product
        back = only_consumer(y, "BatchToSpaceND")
        is_plain = form.padding == "valid" and {*form.strides, *form.rates} == {1}
        if not (back and is_plain and form.outputs_last):
            raise ObstacleError("it is applied to a rearranged batch")
        rates, margins, crops = (
            self._space_to_batch_arguments[t.name] for t in (*x.op.inputs[1:], back.inputs[2])
        )
        if not len(rates) == len(form.window) == x.shape.rank - 2 or (margins < crops).any():
            raise ObstacleError("it is applied to a rearranged batch")
        padding = tuple(map(tuple, (margins - crops).tolist()))
        form = replace(form, rates=tuple(rates.tolist()), padding=padding)
        return MatrixProduct(form, x.op.inputs[0], back.outputs[0], (-1,))

    @cached_property
    def _space_to_batch_arguments(self) -> Mapping[str, Any]:
        """The values of the dilation rates, paddings and crops on one batch, by tensor name.

        They may depend on the input's size, but the paddings minus the crops do not.
        """
        graph, kinds = self._graph, ("SpaceToBatchND", "BatchToSpaceND")
        wanted = {x.name: x for op in self._order if op.type in kinds for x in op.inputs[1:]}
        values = Subgraph(graph, graph.inputs, wanted)(tf.nest.flatten(self._sample), {})
        return {name: value.numpy() for name, value in values.items()}

    def _bias_and_output(self, product: MatrixProduct) -> tuple[str | None, tf.Tensor | None]:
        """Return the name of the bias that is added to a product, and the resulting tensor.

        Either is None if it is not found. So is the tensor if it was transposed on the way.
        """
        y, axes, in_order = product.output, product.axes, True
        if not axes or y.shape.rank is None or None in (sizes := [y.shape[a] for a in axes]):
            return None, None
        outputs = math.prod(sizes)
        while op := only_consumer(y, "Transpose", *RESHAPES):
            if not (moved := moved_axes(op, axes, outputs)):
                return None, None
            y, axes, in_order = op.outputs[0], moved, in_order and op.type != "Transpose"
        bias = None
        if op := only_consumer(y, "BiasAdd", "AddV2", "Add"):
            term = op.inputs[1] if op.inputs[0] is y else op.inputs[0]
            if _is_per_output(op, term, y, axes) and (bias := self._weight_in_order(term)):
                y = op.outputs[0]
        return bias, y if in_order else None

    def _weight_in_order(self, tensor: tf.Tensor) -> str | None:
        """Return the name of the weight that `tensor` is a view of, unless it is transposed."""
        while tensor.op.type in VIEWS and tensor.op.type != "Transpose":
            tensor = tensor.op.inputs[0]
        return self._name_of.get(tensor.op)


def _is_per_output(add: tf.Operation, term: tf.Tensor, y: tf.Tensor, axes: tuple[int, ...]) -> bool:
    """Return whether `term` adds one value to each output feature of `y`, along `axes`."""
    if not term.shape.is_fully_defined():
        return False
    end = -1
    if add.type == "BiasAdd" and add.get_attr("data_format") == b"NCHW":
        end = 1 - y.shape.rank
    along = {end - n: size for n, size in enumerate(reversed(term.shape.as_list())) if size > 1}
    return along == {axis: y.shape[axis] for axis in axes if y.shape[axis] != 1}


def _comparison_key(form: LinearForm) -> object:
    """Return a value that is equal for forms that also lay out their kernel in the same way."""
    return (form, form.layout) if isinstance(form, Projection) else form
