"""Describes a `MatMul`, `BatchMatMul` or `Einsum` op as a `Projection` of a stored kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from pruner.models.graph.views import ObstacleError, flattened
from pruner.models.linear import LinearForm, einsum_form

MATMULS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")


@dataclass(frozen=True)
class MatrixProduct:
    """One place at which a graph multiplies an input by a kernel."""

    form: LinearForm
    input: tf.Tensor
    output: tf.Tensor
    axes: tuple[int, ...]
    """The axes of `output` that hold the output features, as negative indices. Empty if unknown."""


def projection(
    op: tf.Operation,
    x: tf.Tensor,
    kernel: tf.Tensor,
    stored: Sequence[Sequence[int]],
    shape: tuple[int, ...],
) -> MatrixProduct:
    """Describe an op that multiplies `x` by `kernel`, or raise `ObstacleError`.

    `kernel` may be a reshaped or transposed view of a weight of `shape`. For each of its axes,
    `stored` lists the axes of the weight that it merges.
    """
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
        of_kind = flattened([a for a, k in zip(stored, form.layout, strict=True) if k == kind])
        if of_kind != sorted(of_kind):
            raise ObstacleError("it is rearranged before it is applied")
        for axis in of_kind:
            layout[axis] = kind
    produced = [axis for axis in letters if axis not in named]
    tail = result.rpartition("...")[-1]
    has_axes = form.groups == 1 and produced == [axis for axis in tail if axis in produced]
    axes = tuple(tail.index(axis) - len(tail) for axis in produced) if has_axes else ()
    return MatrixProduct(replace(form, layout="".join(layout)), x, op.outputs[0], axes)


def _equation(op: tf.Operation) -> str:
    """Return the einsum equation that the op computes."""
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
    """Return the static size of the axis of `x` that has this letter in `subscripts`."""
    head, _, tail = subscripts.partition("...")
    size: int | None = x.shape[
        head.index(letter) if letter in head else tail.index(letter) - len(tail)
    ]
    return size
