"""Follows a linear op's output through a trace to the residual addition that it joins."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from pruner.models.linear import Convolution, LinearForm
from pruner.models.transformers.tracing import RETURN, TracedOp, TracedTensor

ADDITIONS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
COPIES = {RETURN, "clone", "contiguous"}

_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_RESHAPES = {"view", "reshape"}


@dataclass
class ModuleResidualPath:
    """The reshapes and scalings that follow a linear op, up to an addition or any other op."""

    value: TracedTensor
    """The tensor at the end of the path."""
    axes: list[int]
    """For each axis of `value`, its position in the op's output with channels last."""
    gain: Any = None
    """The factor, of shape `[outputs]`, that the path applies to each output."""
    has_batch_norm: bool = False
    skip: TracedTensor | None = None
    """The other term of the addition, if the path ends in one."""

    @property
    def output_axis(self) -> int:
        return self.axes.index(len(self.axes) - 1)

    def outputs_last(self, skip: torch.Tensor) -> torch.Tensor:
        return skip.movedim(tuple(range(skip.ndim)), self.axes)


def residual_path(output: TracedTensor, form: LinearForm) -> ModuleResidualPath:
    """Follow `output`, the result of a linear op of this `form`, through reshapes and scalings.

    The result has a `skip` only if the path ends in the addition of a skip connection.
    """
    axes = list(range(len(output.shape)))
    if isinstance(form, Convolution):
        axes.insert(1, axes.pop())
    residual = ModuleResidualPath(output, axes)
    while len(residual.value.readers) == 1:
        [operation] = residual.value.readers
        if operation.name in ADDITIONS:
            other = _other_operand(operation, residual.value)
            depends_on_input = isinstance(other, TracedTensor) and other.sources
            if depends_on_input and other.shape == residual.value.shape:
                residual.skip = other
            break
        if not _extend(operation, residual):
            break
        residual.value = operation.outputs[0]
    return residual


def _extend(operation: TracedOp, residual: ModuleResidualPath) -> bool:
    """Extend the path by an op that only moves or scales the outputs, or else return False."""
    name, axes, numbers = operation.name, residual.axes, operation.args[1:]
    if name in _RESHAPES:
        shape = operation.outputs[0].shape
        if axes != sorted(axes) or shape[-1:] != residual.value.shape[-1:]:
            return False
        residual.axes = list(range(len(shape)))
    elif name == "permute" and not operation.kwargs:
        residual.axes = [axes[axis] for axis in (numbers if len(numbers) > 1 else numbers[0])]
    elif name == "transpose" and not operation.kwargs:
        first, second = numbers
        axes[first], axes[second] = axes[second], axes[first]
    elif name in _PRODUCTS or name == "batch_norm":
        factor = (_factor if name in _PRODUCTS else _batch_norm_factor)(operation, residual)
        if factor is None:
            return False
        residual.gain = factor if residual.gain is None else residual.gain * factor
        residual.has_batch_norm |= name == "batch_norm"
    else:
        return name in COPIES
    return True


def _other_operand(operation: TracedOp, value: TracedTensor) -> Any:
    if len(operation.args) != 2 or operation.kwargs:
        return None
    return operation.args[operation.args[0] is value]


def _factor(operation: TracedOp, residual: ModuleResidualPath) -> torch.Tensor | None:
    """Return the constant that multiplies each output, if it is the same at every position."""
    other, shape = _other_operand(operation, residual.value), residual.value.shape
    factor = other.constant if isinstance(other, TracedTensor) else other
    if factor is None or operation.outputs[0].shape != shape:
        return None
    factor = torch.as_tensor(factor, dtype=torch.float32).cpu()
    sizes = (1,) * (len(shape) - factor.ndim) + tuple(factor.shape)
    if math.prod(sizes) != sizes[residual.output_axis]:
        return None
    return factor.flatten().expand(shape[residual.output_axis])


def _batch_norm_factor(operation: TracedOp, residual: ModuleResidualPath) -> torch.Tensor | None:
    options = operation.kwargs
    if residual.output_axis != 1 or options.get("training", True):
        return None
    factor = (operation.args[2].constant + options["eps"]).rsqrt()
    return (factor if options["weight"] is None else factor * options["weight"].constant).cpu()
