"""Finds where a flat graph multiplies by a kernel, from its ops alone."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from pruner.models.graph.graph import Graph, Stretch
from pruner.models.graph.inlining import CONVOLUTIONS, uncompiled
from pruner.models.graph.walk import Use
from pruner.models.linear import Convolution, LinearForm, Projection, einsum_form
from pruner.models.protocol import Inputs, Site

_RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
_VIEWS = ("ReadVariableOp", "Cast", "Transpose", *_RESHAPES)
_MEASURES = ("Shape", "VariableShape", "Size", "Rank")
_MATMULS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")


class _ObstacleError(Exception):
    """Why a kernel has no site."""


@dataclass(frozen=True)
class _Product:
    form: LinearForm
    input: tf.Tensor
    output: tf.Tensor
    axes: tuple[int, ...]
    """Those of `output` that run over the form's outputs, counted from the end. Maybe unknown."""


def find_uses(
    graph: Graph, kernels: Collection[str], sample: Inputs
) -> tuple[list[Use], dict[str, str]]:
    """The uses of `kernels` in the graph's order, and why each other kernel has none."""
    finder, uses, obstacles = _Finder(graph, sample), [], {}
    for name in kernels:
        try:
            uses.append(finder.use(name))
        except _ObstacleError as obstacle:
            obstacles[name] = str(obstacle)
    return sorted(uses, key=lambda use: finder.first_use[use.site.kernel]), obstacles


class _Finder:
    def __init__(self, graph: Graph, sample: Inputs) -> None:
        self._graph, self._sample = graph, sample
        self._order = {op: n for n, op in enumerate(graph.function.graph.get_operations())}
        self._name_of = {graph.weight(name).op: name for name in graph.variables}
        self.first_use: dict[str, int] = {}

    def use(self, name: str) -> Use:
        readers = list(_readers(self._graph.weight(name))) if name in self._graph.variables else []
        if not readers:
            raise _ObstacleError("the signature does not use it")
        self.first_use[name] = min(self._order[op] for op, _ in readers)
        shape = tuple(self._graph.variables[name].shape)
        products = [self._product(op, kernel, shape) for op, kernel in readers]
        form = products[0].form
        if any(_fields(product.form) != _fields(form) for product in products):
            raise _ObstacleError("it is applied in different ways")
        biases, outputs = zip(*map(self._biased, products), strict=True)
        bias = biases[0] if len(set(biases)) == 1 else None
        if bias and len(list(_readers(self._graph.weight(bias)))) != len(products):
            bias = None  # A refit would also change whatever else reads it.
        output = outputs[0] if len(products) == 1 else None
        return Use(Site(name, bias, form), [product.input for product in products], output)

    def _product(self, op: tf.Operation, kernel: tf.Tensor, shape: tuple[int, ...]) -> _Product:
        kind = uncompiled(op).type
        if kind not in (*_MATMULS, "Einsum", *CONVOLUTIONS):
            in_function = kind.removeprefix("Stateless") in ("While", "If", "Case")
            raise _ObstacleError(
                "it is used in a loop or a branch" if in_function else f"it is used by {kind}"
            )
        others = [x for x in op.inputs if x is not kernel]
        if len(others) != 1 or _source(others[0]).op in self._name_of:
            raise _ObstacleError("it is multiplied by another weight")
        axes = _stored_axes(kernel, shape)
        if kind not in CONVOLUTIONS:
            return _projection(op, others[0], kernel, axes, shape)
        if kernel is not op.inputs[1] or _joined(axes) != _long_axes(shape):
            raise _ObstacleError("it is rearranged before it is applied")
        return self._convolution(op)

    def _convolution(self, op: tf.Operation) -> _Product:
        (x, kernel), y, inner = op.inputs, op.outputs[0], uncompiled(op)
        last = inner.get_attr("data_format").endswith(b"C")
        space, channel = (slice(1, -1), -1) if last else (slice(2, None), 1)
        *window, depth, _ = kernel.shape
        if x.shape.rank is None or x.shape[channel] is None:
            raise _ObstacleError("the number of its input's channels is not known")
        strides, rates = (tuple(inner.get_attr(key)[space]) for key in ("strides", "dilations"))
        padding = inner.get_attr("padding").decode().lower()
        if padding == "explicit":
            margins = inner.get_attr("explicit_paddings")
            padding = tuple(zip(margins[::2], margins[1::2], strict=True))[space]
        groups, features = x.shape[channel] // depth, depth * math.prod(window)
        form = Convolution(groups, features, tuple(window), strides, rates, padding, last)
        axis = -1 if last else 1 - x.shape.rank
        return self._dilated(_Product(form, x, y, (axis,)), form)

    def _dilated(self, product: _Product, form: Convolution) -> _Product:
        """Look through the ops that fold a dilation into the batch. They add rows of padding."""
        x, y = product.input, product.output
        if x.op.type == "ExpandDims" and (squeeze := _only_reader(y, "Squeeze")):  # A Conv1D.
            x, y = x.op.inputs[0], squeeze.outputs[0]
            form = replace(form, window=form.window[1:], strides=form.strides[1:])
        if x.op.type != "SpaceToBatchND":
            return product
        back = _only_reader(y, "BatchToSpaceND")
        is_plain = form.padding == "valid" and {*form.strides, *form.rates} == {1}
        if not (back and is_plain and form.outputs_last):
            raise _ObstacleError("it is applied to a rearranged batch")
        rates, margins, crops = (self._folds[t.name] for t in (*x.op.inputs[1:], back.inputs[2]))
        if not len(rates) == len(form.window) == x.shape.rank - 2 or (margins < crops).any():
            raise _ObstacleError("it is applied to a rearranged batch")
        padding = tuple(map(tuple, (margins - crops).tolist()))
        form = replace(form, rates=tuple(rates.tolist()), padding=padding)
        return _Product(form, x.op.inputs[0], back.outputs[0], (-1,))

    @cached_property
    def _folds(self) -> Mapping[str, Any]:
        """Rates, margins and crops on one batch. Margins less crops are the same on any other."""
        graph, kinds = self._graph, ("SpaceToBatchND", "BatchToSpaceND")
        wanted = {x.name: x for op in self._order if op.type in kinds for x in op.inputs[1:]}
        values = Stretch(graph, graph.inputs, wanted)(tf.nest.flatten(self._sample), {})
        return {name: value.numpy() for name, value in values.items()}

    def _biased(self, product: _Product) -> tuple[str | None, tf.Tensor | None]:
        """The bias that is added to a product, and the result if it is in the product's order."""
        y, axes, in_order = product.output, product.axes, True
        if not axes or y.shape.rank is None or None in (sizes := [y.shape[a] for a in axes]):
            return None, None
        outputs = math.prod(sizes)
        while op := _only_reader(y, "Transpose", *_RESHAPES):
            if not (moved := _moved(op, axes, outputs)):
                return None, None
            y, axes, in_order = op.outputs[0], moved, in_order and op.type != "Transpose"
        bias = None
        if op := _only_reader(y, "BiasAdd", "AddV2", "Add"):
            term = op.inputs[1] if op.inputs[0] is y else op.inputs[0]
            if _is_per_output(op, term, y, axes) and (bias := self._weight_in_order(term)):
                y = op.outputs[0]
        return bias, y if in_order else None

    def _weight_in_order(self, tensor: tf.Tensor) -> str | None:
        while tensor.op.type in _VIEWS and tensor.op.type != "Transpose":
            tensor = tensor.op.inputs[0]
        return self._name_of.get(tensor.op)


def _projection(
    op: tf.Operation,
    x: tf.Tensor,
    kernel: tf.Tensor,
    stored: Sequence[Sequence[int]],
    shape: tuple[int, ...],
) -> _Product:
    operands, result = _equation(op).split("->")
    inputs, letters = operands.split(",")[:: 1 if x is op.inputs[0] else -1]
    named = inputs.replace("...", "")
    sizes = dict(zip(letters, kernel.shape, strict=False))
    if (
        "." in letters
        or len(sizes) != len(letters)
        or len(set(named)) != len(named)
        or set(named) - {*letters, *result}
        or set(letters) - {*named, *result}
        or any(_size(x, inputs, axis) not in (sizes[axis], None) for axis in {*named} & {*sizes})
    ):
        raise _ObstacleError("it is not applied as a plain matrix product")
    form = einsum_form(inputs, letters, result, tuple(kernel.shape))
    # The layout so far is that of the operand, whose axes may each join several stored ones.
    layout = ["o"] * len(shape)
    for kind in "sio":
        own = _joined([a for a, k in zip(stored, form.layout, strict=True) if k == kind])
        if own != sorted(own):
            raise _ObstacleError("it is rearranged before it is applied")
        for axis in own:
            layout[axis] = kind
    made = [axis for axis in letters if axis not in named]
    tail = result.rpartition("...")[-1]
    has_axes = form.groups == 1 and made == [axis for axis in tail if axis in made]
    axes = tuple(tail.index(axis) - len(tail) for axis in made) if has_axes else ()
    return _Product(replace(form, layout="".join(layout)), x, op.outputs[0], axes)


def _equation(op: tf.Operation) -> str:
    if op.type == "Einsum":
        return str(op.get_attr("equation").decode())
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    terms = []
    for letters, flag, operand in zip(("mk", "kn"), flags, op.inputs, strict=True):
        if operand.shape.rank is None:
            raise _ObstacleError("the rank of its input is not known")
        batch = "ABCDEFGH"[: operand.shape.rank - 2][::-1]
        terms.append(batch + letters[:: -1 if op.get_attr(flag) else 1])
    return f"{terms[0]},{terms[1]}->{max(terms, key=len)[:-2]}mn"


def _size(x: tf.Tensor, subscripts: str, letter: str) -> int | None:
    head, _, tail = subscripts.partition("...")
    size: int | None = x.shape[
        head.index(letter) if letter in head else tail.index(letter) - len(tail)
    ]
    return size


def _stored_axes(view: tf.Tensor, shape: tuple[int, ...]) -> list[list[int]]:
    """For each axis of a view of a weight, the stored axes longer than 1 that it joins."""
    op = view.op
    if op.type == "ReadVariableOp":
        return [[axis] if size > 1 else [] for axis, size in enumerate(shape)]
    axes = _stored_axes(op.inputs[0], shape)
    if op.type == "Transpose" and (order := tf.get_static_value(op.inputs[1])) is not None:
        return [axes[axis] for axis in order]
    if op.type == "Transpose" or not view.shape.is_fully_defined():
        raise _ObstacleError("it is rearranged before it is applied")
    waiting, joined = _joined(axes), []
    for size in view.shape:
        own: list[int] = []
        while (taken := math.prod(shape[axis] for axis in own)) < size:
            own.append(waiting.pop(0))
        if taken != size:
            raise _ObstacleError("it is rearranged before it is applied")
        joined.append(own)
    return joined


def _moved(op: tf.Operation, axes: tuple[int, ...], outputs: int) -> tuple[int, ...]:
    """Where a transpose or a reshape puts the `axes` of a product's outputs, if that is known."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    if after.rank is None:
        return ()
    if op.type == "Transpose":
        if (order := tf.get_static_value(op.inputs[1])) is None:
            return ()
        moved = [list(order).index(axis + after.rank) - after.rank for axis in axes]
        return tuple(moved) if moved == sorted(moved) else ()
    if axes != tuple(range(axes[0], axes[-1] + 1)):
        return ()
    if op.type == "Squeeze" and axes[-1] != -1:  # A Conv1D with its channels first.
        dropped = [axis % before.rank - before.rank for axis in op.get_attr("squeeze_dims")]
        is_known = dropped and not set(dropped) & set(axes)
        return tuple(axis + sum(d > axis for d in dropped) for axis in axes) if is_known else ()
    counts = range(1, after.rank + 1) if axes[-1] == -1 else ()
    return next((tuple(range(-n, 0)) for n in counts if after[-n:].num_elements() == outputs), ())


def _is_per_output(add: tf.Operation, term: tf.Tensor, y: tf.Tensor, axes: tuple[int, ...]) -> bool:
    if not term.shape.is_fully_defined():
        return False
    end = -1
    if add.type == "BiasAdd" and add.get_attr("data_format") == b"NCHW":
        end = 1 - y.shape.rank
    along = {end - n: size for n, size in enumerate(reversed(term.shape.as_list())) if size > 1}
    return along == {axis: y.shape[axis] for axis in axes if y.shape[axis] != 1}


def _readers(tensor: tf.Tensor) -> Iterator[tuple[tf.Operation, tf.Tensor]]:
    """Each op that computes with a weight, and the view of it that the op takes."""
    for op in dict.fromkeys(tensor.consumers()):
        if op.type in _VIEWS and (op.type != "Cast" or op.outputs[0].dtype.is_floating):
            yield from _readers(op.outputs[0])
        elif op.type not in _MEASURES:
            yield op, tensor


def _source(view: tf.Tensor) -> tf.Tensor:
    return _source(view.op.inputs[0]) if view.op.type in _VIEWS else view


def _only_reader(tensor: tf.Tensor, *kinds: str) -> tf.Operation | None:
    readers = [op for op in tensor.consumers() if op.type not in _MEASURES]
    return readers[0] if len(readers) == 1 and readers[0].type in kinds else None


def _joined(axes: Sequence[Sequence[int]]) -> list[int]:
    return [axis for own in axes for axis in own]


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _fields(form: LinearForm) -> object:
    return (form, form.layout) if isinstance(form, Projection) else form
