"""Describes the torch modules that are matrix products: linear layers and convolutions.

The description is a `LinearForm`, which reshapes a layer's input and kernel into plain matrices.
"""

import math
from contextlib import suppress

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from pruner.models.linear import Convolution, LinearForm, Projection


def linear_form(module: nn.Module) -> LinearForm | None:
    """Return the module's form, for inputs with channels last, or None if it is not linear."""
    if _behaves_as(module, nn.Linear) or _computes_linear(module):
        return Projection(1, module.in_features, "...i->...i", "oi", outputs_last=True)
    if _behaves_as(module, Conv1D):
        return Projection(1, module.nx, "...i->...i", "io", outputs_last=True)
    is_convolution = any(_behaves_as(module, kind) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d))
    if not is_convolution or module.padding_mode != "zeros":
        return None
    padding = module.padding
    return Convolution(
        module.groups,
        math.prod(module.weight.shape[1:]),
        module.kernel_size,
        module.stride,
        module.dilation,
        padding if isinstance(padding, str) else tuple((zeros, zeros) for zeros in padding),
        outputs_last=True,
        kernel_outputs_first=True,
    )


def channels_last(form: LinearForm, x: torch.Tensor) -> torch.Tensor:
    """Move the channels last, if `x` is the input or the output of a convolution."""
    return x.movedim(1, -1) if isinstance(form, Convolution) else x


def match_sizes_to_weight(module: nn.Module) -> None:
    """Update the sizes that a layer states, after its weight has been cut."""
    shape = module.weight.shape
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = shape
    elif isinstance(module, Conv1D):
        module.nx, module.nf = shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        if module.groups == module.in_channels == module.out_channels > 1:  # It is depthwise.
            module.groups = shape[0]
        module.out_channels, module.in_channels = shape[0], shape[1] * module.groups
    elif hasattr(module, "num_features"):
        module.num_features = shape[0]


def _behaves_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    return isinstance(module, kind) and type(module).forward is kind.forward


def _computes_linear(module: nn.Module) -> bool:
    """Test whether a subclass of `Linear` computes the same product, as Falcon's does."""
    if isinstance(module, nn.Linear):
        random = torch.Generator().manual_seed(0)
        x = torch.randn(2, 3, module.in_features, generator=random).to(module.weight)
        with suppress(Exception):  # It may take other arguments, or give more than a tensor.
            return bool(module(x).allclose(nn.Linear.forward(module, x), rtol=1e-4, atol=1e-5))
    return False
