"""Two independent ways to leave layers out of a torch module, so that one can check the other."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pruner.models.transformers.network import Network
from pruner.models.transformers.tensors import map_tensors
from pruner.weights.residual_layers import ResidualLayer


@dataclass(frozen=True)
class Passthrough:
    """Stands in for a layer's `forward`, and returns arguments in the form of its result."""

    @dataclass(frozen=True)
    class Argument:
        key: int | str
        """A position or a keyword."""

    result: Any
    """The layer's result, with an `Argument` for each tensor, or None if nothing reads it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return map_tensors(lambda argument: given[argument.key], self.result, self.Argument)


@dataclass(frozen=True, kw_only=True)
class ModuleLayer(ResidualLayer):
    """A residual layer of a torch module."""

    path: str
    passthrough: Passthrough


def network_without(network: Network, layers: Iterable[ModuleLayer]) -> Network:
    """Return a network in which these layers have no weights and compute nothing.

    Each stays in its list as an empty module, so the other layers keep their names and whatever
    the model derives from their positions.
    """
    edited = network.changed({})
    for layer in layers:
        module = edited.module.get_submodule(layer.path)
        members = [*module.named_children(), *module.named_parameters(recurse=False)]
        for name, _ in members:
            delattr(module, name)
        module.forward = layer.passthrough
        edited.forget(layer.tensors)
    return edited


def network_skipping(network: Network, layers: Iterable[ModuleLayer]) -> Network:
    """Return the full-size network in which these layers run, but their input is passed on."""
    edited = network.changed({})
    for layer in layers:
        module = edited.module.get_submodule(layer.path)
        module.forward = partial(_with_input_as_output, module.forward)
    return edited


def _with_input_as_output(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first = (*args, *kwargs.values())[0].clone()  # The layer may write to it.
    count = itertools.count()
    return map_tensors(lambda x: x if next(count) else first, forward(*args, **kwargs))
