"""Finds where a flat graph multiplies by a kernel, from its ops alone."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from pruner.data.runnable import Inputs
from pruner.models.graph.graph import Graph, Subgraph
from pruner.models.graph.inlining import CONVOLUTIONS, uncompiled
from pruner.models.graph.products import MATMULS, Product, projection
from pruner.models.graph.sequential_pass import Use
from pruner.models.graph.views import (
    RESHAPES,
    VIEWS,
    ObstacleError,
    flattened,
    long_axes,
    moved_axes,
    only_reader,
    readers_of,
    source_of,
    stored_axes,
)
from pruner.models.linear import Convolution, LinearForm, Projection
from pruner.models.protocol import LinearOp


def find_uses(
    graph: Graph, kernels: Collection[str], sample: Inputs
) -> tuple[list[Use], dict[str, str]]:
    """The uses of `kernels` in the graph's order, and why each other kernel has none."""
    finder, uses, obstacles = _Finder(graph, sample), [], {}
    for name in kernels:
        try:
            uses.append(finder.use(name))
        except ObstacleError as obstacle:
            obstacles[name] = str(obstacle)
    return sorted(uses, key=lambda use: finder.first_use[use.site.kernel]), obstacles


class _Finder:
    def __init__(self, graph: Graph, sample: Inputs) -> None:
        self._graph, self._sample = graph, sample
        self._order = {op: n for n, op in enumerate(graph.function.graph.get_operations())}
        self._name_of = {graph.weight(name).op: name for name in graph.variables}
        self.first_use: dict[str, int] = {}

    def use(self, name: str) -> Use:
        readers = (
            list(readers_of(self._graph.weight(name))) if name in self._graph.variables else []
        )
        if not readers:
            raise ObstacleError("the signature does not use it")
        self.first_use[name] = min(self._order[op] for op, _ in readers)
        shape = tuple(self._graph.variables[name].shape)
        products = [self._product(op, kernel, shape) for op, kernel in readers]
        form = products[0].form
        if any(_fields(product.form) != _fields(form) for product in products):
            raise ObstacleError("it is applied in different ways")
        biases, outputs = zip(*map(self._biased, products), strict=True)
        bias = biases[0] if len(set(biases)) == 1 else None
        if bias and len(list(readers_of(self._graph.weight(bias)))) != len(products):
            bias = None  # A refit would also change whatever else reads it.
        output = outputs[0] if len(products) == 1 else None
        return Use(LinearOp(name, bias, form), [product.input for product in products], output)

    def _product(self, op: tf.Operation, kernel: tf.Tensor, shape: tuple[int, ...]) -> Product:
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

    def _convolution(self, op: tf.Operation) -> Product:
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
        return self._dilated(Product(form, x, y, (axis,)), form)

    def _dilated(self, product: Product, form: Convolution) -> Product:
        """Look through the ops that fold a dilation into the batch. They add rows of padding."""
        x, y = product.input, product.output
        if x.op.type == "ExpandDims" and (squeeze := only_reader(y, "Squeeze")):  # A Conv1D.
            x, y = x.op.inputs[0], squeeze.outputs[0]
            form = replace(form, window=form.window[1:], strides=form.strides[1:])
        if x.op.type != "SpaceToBatchND":
            return product
        back = only_reader(y, "BatchToSpaceND")
        is_plain = form.padding == "valid" and {*form.strides, *form.rates} == {1}
        if not (back and is_plain and form.outputs_last):
            raise ObstacleError("it is applied to a rearranged batch")
        rates, margins, crops = (self._folds[t.name] for t in (*x.op.inputs[1:], back.inputs[2]))
        if not len(rates) == len(form.window) == x.shape.rank - 2 or (margins < crops).any():
            raise ObstacleError("it is applied to a rearranged batch")
        padding = tuple(map(tuple, (margins - crops).tolist()))
        form = replace(form, rates=tuple(rates.tolist()), padding=padding)
        return Product(form, x.op.inputs[0], back.outputs[0], (-1,))

    @cached_property
    def _folds(self) -> Mapping[str, Any]:
        """Rates, margins and crops on one batch. Margins less crops are the same on any other."""
        graph, kinds = self._graph, ("SpaceToBatchND", "BatchToSpaceND")
        wanted = {x.name: x for op in self._order if op.type in kinds for x in op.inputs[1:]}
        values = Subgraph(graph, graph.inputs, wanted)(tf.nest.flatten(self._sample), {})
        return {name: value.numpy() for name, value in values.items()}

    def _biased(self, product: Product) -> tuple[str | None, tf.Tensor | None]:
        """The bias that is added to a product, and the result if it is in the product's order."""
        y, axes, in_order = product.output, product.axes, True
        if not axes or y.shape.rank is None or None in (sizes := [y.shape[a] for a in axes]):
            return None, None
        outputs = math.prod(sizes)
        while op := only_reader(y, "Transpose", *RESHAPES):
            if not (moved := moved_axes(op, axes, outputs)):
                return None, None
            y, axes, in_order = op.outputs[0], moved, in_order and op.type != "Transpose"
        bias = None
        if op := only_reader(y, "BiasAdd", "AddV2", "Add"):
            term = op.inputs[1] if op.inputs[0] is y else op.inputs[0]
            if _is_per_output(op, term, y, axes) and (bias := self._weight_in_order(term)):
                y = op.outputs[0]
        return bias, y if in_order else None

    def _weight_in_order(self, tensor: tf.Tensor) -> str | None:
        while tensor.op.type in VIEWS and tensor.op.type != "Transpose":
            tensor = tensor.op.inputs[0]
        return self._name_of.get(tensor.op)


def _is_per_output(add: tf.Operation, term: tf.Tensor, y: tf.Tensor, axes: tuple[int, ...]) -> bool:
    if not term.shape.is_fully_defined():
        return False
    end = -1
    if add.type == "BiasAdd" and add.get_attr("data_format") == b"NCHW":
        end = 1 - y.shape.rank
    along = {end - n: size for n, size in enumerate(reversed(term.shape.as_list())) if size > 1}
    return along == {axis: y.shape[axis] for axis in axes if y.shape[axis] != 1}


def _fields(form: LinearForm) -> object:
    return (form, form.layout) if isinstance(form, Projection) else form
