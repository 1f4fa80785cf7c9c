"""Measures the variance that reaches a model's first batch norm, beside the one that it stored."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from pruner.data.runnable import ChannelVariances, Inputs
from pruner.models.transformers.tensors import to_numpy

_USUAL_PIXEL_DEVIATION = 64  # Of photographs, in values of 0 to 255.


def normalization_variances(
    module: torch.nn.Module, image_processor: Any, inputs: Inputs, run: Callable[[Inputs], object]
) -> list[ChannelVariances]:
    """Return each channel's variance on `inputs` at the first batch norm, and its stored variance.

    A large difference suggests that the samples are not scaled as they were in training. `run` runs
    the model on a batch. For a model without a batch norm, the variance of the pixels is compared
    with what its image processor would give for typical photographs.
    """
    norms = [each for each in module.modules() if getattr(each, "running_var", None) is not None]
    if not norms:
        return _pixel_variances(image_processor, inputs)
    found: list[ChannelVariances] = []

    def record(norm: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        if not found:
            channels = arguments[0].transpose(0, 1).flatten(1)
            variances = to_numpy(channels.var(1, correction=0)), to_numpy(norm.running_var)
            found.append(ChannelVariances(*variances, channels.shape[1], is_moving_average=True))

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(record))
        run(inputs)
    return found


def _pixel_variances(processor: Any, inputs: Inputs) -> list[ChannelVariances]:
    pixels = inputs.get("pixel_values") if isinstance(inputs, dict) else None
    if pixels is None or not getattr(processor, "do_rescale", False):
        return []
    deviation = _USUAL_PIXEL_DEVIATION * processor.rescale_factor
    if getattr(processor, "do_normalize", False):
        deviation /= np.mean(processor.image_std)
    variances = np.array([[pixels.var(dtype=float)], [deviation**2]])
    return [ChannelVariances(variances[0], variances[1], pixels.size, is_moving_average=False)]
