"""Follows a site's output through a trace, to the sum that it joins."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from pruner.models.linear import Convolution, LinearForm
from pruner.models.transformers.tracing import RETURN, Operation, Value

ADDITIONS = {"add", "add_", "__add__", "__radd__", "__iadd__"}

_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_COPIES = {RETURN, "clone", "contiguous"}
_RESHAPES = {"view", "reshape"}


@dataclass
class Sequel:
    """What becomes of a site's output for as long as only one thing reads it."""

    value: Value
    axes: list[int]
    """For each axis of `value`, its place once the site's outputs are last."""
    gain: Any = None
    has_batch_norm: bool = False
    skip: Value | None = None
    """What is then added to it."""

    @property
    def output_axis(self) -> int:
        return self.axes.index(len(self.axes) - 1)

    def outputs_last(self, skip: torch.Tensor) -> torch.Tensor:
        return skip.movedim(tuple(range(skip.ndim)), self.axes)


def sequel_of(output: Value, form: LinearForm) -> Sequel:
    axes = list(range(len(output.shape)))
    if isinstance(form, Convolution):
        axes.insert(1, axes.pop())
    sequel = Sequel(output, axes)
    while len(sequel.value.readers) == 1:
        [operation] = sequel.value.readers
        if operation.name in ADDITIONS:
            other = _other_operand(operation, sequel.value)
            if isinstance(other, Value) and other.sources and other.shape == sequel.value.shape:
                sequel.skip = other
            break
        if not _pass_through(operation, sequel):
            break
        sequel.value = operation.outputs[0]
    return sequel


def _pass_through(operation: Operation, sequel: Sequel) -> bool:
    """Take in an operation that only moves or scales the outputs, or else return False."""
    name, axes, numbers = operation.name, sequel.axes, operation.args[1:]
    if name in _RESHAPES:
        shape = operation.outputs[0].shape
        if axes != sorted(axes) or shape[-1:] != sequel.value.shape[-1:]:
            return False
        sequel.axes = list(range(len(shape)))
    elif name == "permute" and not operation.kwargs:
        sequel.axes = [axes[axis] for axis in (numbers if len(numbers) > 1 else numbers[0])]
    elif name == "transpose" and not operation.kwargs:
        first, second = numbers
        axes[first], axes[second] = axes[second], axes[first]
    elif name in _PRODUCTS or name == "batch_norm":
        factor = (_factor if name in _PRODUCTS else _batch_norm_factor)(operation, sequel)
        if factor is None:
            return False
        sequel.gain = factor if sequel.gain is None else sequel.gain * factor
        sequel.has_batch_norm |= name == "batch_norm"
    else:
        return name in _COPIES
    return True


def _other_operand(operation: Operation, value: Value) -> Any:
    if len(operation.args) != 2 or operation.kwargs:
        return None
    return operation.args[operation.args[0] is value]


def _factor(operation: Operation, sequel: Sequel) -> torch.Tensor | None:
    """The constant that multiplies each output, if it is the same at every position."""
    other, shape = _other_operand(operation, sequel.value), sequel.value.shape
    factor = other.constant if isinstance(other, Value) else other
    if factor is None or operation.outputs[0].shape != shape:
        return None
    factor = torch.as_tensor(factor, dtype=torch.float32).cpu()
    sizes = (1,) * (len(shape) - factor.ndim) + tuple(factor.shape)
    if math.prod(sizes) != sizes[sequel.output_axis]:
        return None
    return factor.flatten().expand(shape[sequel.output_axis])


def _batch_norm_factor(operation: Operation, sequel: Sequel) -> torch.Tensor | None:
    options = operation.kwargs
    if sequel.output_axis != 1 or options.get("training", True):
        return None
    factor = (operation.args[2].constant + options["eps"]).rsqrt()
    return (factor if options["weight"] is None else factor * options["weight"].constant).cpu()
