"""Takes the gradient of a torch module's outputs with respect to the output of each linear op."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf
import torch

from pruner.models.linear import gradient_rows
from pruner.models.protocol import Directions
from pruner.models.transformers.arguments import Arguments, output_mask_name
from pruner.models.transformers.forms import channels_last
from pruner.models.transformers.linear_ops import ModuleLinearOp
from pruner.models.transformers.readout import Readout
from pruner.models.transformers.tensors import to_numpy, to_tensorflow
from pruner.models.transformers.tracing import CallKey, Forward, Interceptor


def output_gradients(
    interceptor: Interceptor,
    readout: Readout,
    traced_ops: Sequence[ModuleLinearOp],
    arguments: Arguments,
    directions: Directions,
) -> dict[str, tf.Tensor]:
    """Run one batch, and return the gradient of `sum(outputs * directions(outputs))` at each op.

    The result is keyed by kernel name. A gradient has the shape `[groups, rows, outputs]`, with a
    row for each input vector that is not padding.
    """
    by_call: dict[str, list[torch.Tensor]] = {traced.path: [] for traced in traced_ops}
    # The weights are frozen, so this is what makes torch record the ops that follow.
    zero = torch.zeros((), requires_grad=True)

    def watch(key: CallKey, proceed: Forward) -> Any:
        if (calls := by_call.get(key[-1][0])) is None:
            return proceed()
        output = proceed() + zero
        calls.append(output.new_zeros(()).expand(output.shape))
        output.register_hook(partial(calls.__setitem__, len(calls) - 1))
        return output

    with torch.enable_grad():
        result = interceptor.run(watch, arguments, {}, with_gradients=True)
        outputs = [y for y in readout.outputs(result, arguments) if y.is_floating_point()]
        mask = arguments.get(output_mask_name(arguments))
        total = sum(
            (y * _without_padding(y.new_tensor(direction), mask)).sum()
            for y, direction in zip(outputs, directions(list(map(to_numpy, outputs))), strict=True)
        )
        (total + zero).backward()
    return {
        traced.op.kernel: _as_rows(traced, by_call[traced.path], arguments)
        for traced in traced_ops
        if len(by_call[traced.path]) == len(traced.calls)
    }


def _without_padding(direction: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None or direction.shape[:-1] != mask.shape:
        return direction
    return direction * mask[..., None]


def _as_rows(
    traced: ModuleLinearOp, gradients: Sequence[torch.Tensor], arguments: Arguments
) -> tf.Tensor:
    form, rows = traced.op.form, []
    for layout, gradient in zip(traced.layouts, gradients, strict=True):
        real = to_tensorflow(layout.real(channels_last(form, gradient), arguments))
        gain = None if traced.gain is None else to_tensorflow(traced.gain)
        rows.append(gradient_rows(real, form.groups, real.shape[-1], gain))
    return tf.concat(rows, axis=1)
