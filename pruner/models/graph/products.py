"""Reads a graph's matrix products and einsums as projections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from pruner.models.graph.views import ObstacleError, flattened
from pruner.models.linear import LinearForm, einsum_form

MATMULS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")


@dataclass(frozen=True)
class Product:
    form: LinearForm
    input: tf.Tensor
    output: tf.Tensor
    axes: tuple[int, ...]
    """Those of `output` that run over the form's outputs, counted from the end. Maybe unknown."""


def projection(
    op: tf.Operation,
    x: tf.Tensor,
    kernel: tf.Tensor,
    stored: Sequence[Sequence[int]],
    shape: tuple[int, ...],
) -> Product:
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
        raise ObstacleError("it is not applied as a plain matrix product")
    form = einsum_form(inputs, letters, result, tuple(kernel.shape))
    # The layout so far is that of the operand, whose axes may each join several stored ones.
    layout = ["o"] * len(shape)
    for kind in "sio":
        own = flattened([a for a, k in zip(stored, form.layout, strict=True) if k == kind])
        if own != sorted(own):
            raise ObstacleError("it is rearranged before it is applied")
        for axis in own:
            layout[axis] = kind
    made = [axis for axis in letters if axis not in named]
    tail = result.rpartition("...")[-1]
    has_axes = form.groups == 1 and made == [axis for axis in tail if axis in made]
    axes = tuple(tail.index(axis) - len(tail) for axis in made) if has_axes else ()
    return Product(replace(form, layout="".join(layout)), x, op.outputs[0], axes)


def _equation(op: tf.Operation) -> str:
    if op.type == "Einsum":
        return str(op.get_attr("equation").decode())
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    terms = []
    for letters, flag, operand in zip(("mk", "kn"), flags, op.inputs, strict=True):
        if operand.shape.rank is None:
            raise ObstacleError("the rank of its input is not known")
        batch = "ABCDEFGH"[: operand.shape.rank - 2][::-1]
        terms.append(batch + letters[:: -1 if op.get_attr(flag) else 1])
    return f"{terms[0]},{terms[1]}->{max(terms, key=len)[:-2]}mn"


def _size(x: tf.Tensor, subscripts: str, letter: str) -> int | None:
    head, _, tail = subscripts.partition("...")
    size: int | None = x.shape[
        head.index(letter) if letter in head else tail.index(letter) - len(tail)
    ]
    return size
