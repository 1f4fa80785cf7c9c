"""Takes the gradient of a graph's outputs with respect to the tensors of its linear ops."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from pruner.data.runnable import Inputs
from pruner.models.graph.copying import copy_between
from pruner.models.graph.graph import Graph
from pruner.models.graph.padding import with_token_axis, without_padding
from pruner.models.linear import Convolution, LinearForm, gradient_rows
from pruner.models.protocol import Directions

_NO_GRADIENT = (LookupError, NotImplementedError, TypeError, ValueError, tf.errors.OpError)

Padded = tuple[tf.Tensor, tf.Tensor]
"""A tensor and its mask."""


class OpOutputs(NamedTuple):
    """The tensors of one linear op in a graph."""

    products: Sequence[tf.Tensor]
    """For each time that the kernel is applied, the result before any activation."""
    masks: Sequence[tf.Tensor | None]
    """For each product, the mask that `without_padding` takes."""
    gain: tf.Tensor | None
    """The factor by which the model then multiplies each output, as in a batch norm, if any."""


def output_gradients(
    graph: Graph,
    forms: Mapping[str, LinearForm],
    ops: Mapping[str, OpOutputs],
    batches: Iterable[Inputs],
    directions: Directions,
) -> Iterator[dict[str, tf.Tensor]]:
    """Yield, for each batch, the gradient of `sum(outputs * directions(outputs))` at each op.

    `forms`, `ops` and the results are keyed by kernel name. A gradient has the shape
    `[groups, rows, outputs]`, with a row for each input vector that is not padding. Ops without a
    gradient are left out, and the iteration ends early if the backward pass fails.
    """
    usable = {
        name: op
        for name, op in ops.items()
        if op.products and (forms[name].outputs_last or isinstance(forms[name], Convolution))
    }
    outputs = [y for y in graph.outputs if y.dtype.is_floating]
    names: list[str] = []

    def backward(copied: Any) -> list[tf.Tensor]:
        ys, copies = copied
        products = {name: list(op.products) for name, op in copies.items()}
        flat = tf.gradients(_projected(ys, directions), tf.nest.flatten(products))
        gradients = tf.nest.pack_sequence_as(products, flat)
        names.extend(name for name in usable if all(g is not None for g in gradients[name]))
        return [
            _as_rows(forms[name], graph.variables[name], copies[name], gradients[name])
            for name in names
        ]

    if usable and outputs:
        for rows in _run_on_copies(graph, [outputs, usable], backward, batches):
            yield dict(zip(names, rows, strict=True))


def padding_that_counts(
    graph: Graph,
    masks: Mapping[str, tf.Tensor | None],
    padded: Sequence[Padded],
    batches: Iterable[Inputs],
) -> set[str]:
    """Return the names of those tensors whose padding affects the outputs at real positions.

    It does so before a `Flatten`, for example. `masks` holds those of the outputs, by name. A
    tensor without a gradient is not listed.
    """
    floats = ((y, with_token_axis(y)) for y in graph.outputs if y.dtype.is_floating)
    outputs = [(y, None) if x is None else (x, masks.get(x.name)) for y, x in floats]
    if not (outputs and padded):
        return set()

    def directions(arrays: Sequence[Any]) -> list[Any]:
        return [np.random.default_rng(0).standard_normal(y.shape, np.float32) for y in arrays]

    def backward(copied: Any) -> list[tf.Tensor]:
        ys, xs = copied
        total = _projected([without_padding(y, mask) for y, mask in ys], directions)
        gradients = tf.gradients(total, [x for x, _ in xs], unconnected_gradients="zero")
        return [
            tf.math.count_nonzero(g) > tf.math.count_nonzero(without_padding(g, mask))
            for g, (_, mask) in zip(map(tf.convert_to_tensor, gradients), xs, strict=True)
        ]

    results = _run_on_copies(graph, [outputs, padded], backward, batches)
    return {x.name for flags in results for (x, _), flag in zip(padded, flags, strict=True) if flag}


def _run_on_copies(
    graph: Graph,
    tensors: Any,
    backward: Callable[[Any], list[tf.Tensor]],
    batches: Iterable[Inputs],
) -> Iterator[list[tf.Tensor]]:
    """Yield `backward` of the nested `tensors` for each batch, and end early if it fails."""

    def traced(*fed: tf.Tensor) -> list[tf.Tensor]:
        known = {original.name: x for original, x in zip(graph.inputs, fed, strict=True)}
        wanted = [x for x in tf.nest.flatten(tensors) if x is not None]
        copied = copy_between(known, wanted, graph.captured)
        copy_of = {x.name: copy for x, copy in zip(wanted, copied, strict=True)}
        return backward(
            tf.nest.map_structure(lambda x: None if x is None else copy_of[x.name], tensors)
        )

    try:
        run = tf.compat.v1.wrap_function(
            traced, [tf.TensorSpec(x.shape, x.dtype) for x in graph.inputs]
        )
        for batch in batches:
            yield run(*map(tf.convert_to_tensor, tf.nest.flatten(batch)))
    except tf.errors.ResourceExhaustedError:
        raise
    except _NO_GRADIENT:  # Some op has no gradient, or none that runs on this device.
        return


def _projected(outputs: Sequence[tf.Tensor], directions: Directions) -> tf.Tensor:
    """Return `sum(outputs * directions(outputs))`, in which the directions are constants."""

    def from_arrays(*arrays: Any) -> list[Any]:
        return directions(arrays)

    wide = [tf.cast(y, tf.float32) for y in outputs]
    drawn = tf.numpy_function(
        from_arrays, list(map(tf.stop_gradient, wide)), [tf.float32] * len(wide)
    )
    pairs = zip(wide, tf.nest.flatten(drawn), strict=True)
    return tf.add_n([tf.reduce_sum(y * tf.ensure_shape(v, y.shape)) for y, v in pairs])


def _as_rows(
    form: LinearForm, kernel: tf.Variable, op: OpOutputs, gradients: Sequence[tf.Tensor]
) -> tf.Tensor:
    rows, outputs = [], kernel.shape.num_elements() // form.features
    for gradient, mask in zip(gradients, op.masks, strict=True):
        real = without_padding(tf.convert_to_tensor(gradient), mask)
        if not form.outputs_last:
            real = tf.transpose(real, [0, *range(2, real.shape.rank), 1])
        rows.append(gradient_rows(real, form.groups, outputs, op.gain))
    return tf.concat(rows, axis=1)
