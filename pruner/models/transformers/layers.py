"""Finds the residual layers of a torch module, and checks which of them can be dropped.

A residual layer computes `x + branch(x)`, as a transformer layer or a ResNet block does. Such
layers are looked for in *stacks*: a `ModuleList` or `Sequential` of similar modules. The evidence
is a trace, which is the record of the torch ops and submodule calls of one forward pass. A *path*
is the dotted name of a submodule, such as `encoder.layer.3`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from pruner.errors import PrunerError
from pruner.models.transformers.groups import Run, agree
from pruner.models.transformers.layer_skipping import (
    ModuleLayer,
    Passthrough,
    network_skipping,
    network_without,
)
from pruner.models.transformers.network import Network, common_parent, is_within
from pruner.models.transformers.residual_paths import ADDITIONS, COPIES
from pruner.models.transformers.tensors import map_tensors
from pruner.models.transformers.tracing import RETURN, ModuleCall, ModuleTrace, TracedTensor

_TRIAL_FAILED = "a trial without it did not give the outputs of the model with it skipped"


def find_layers(network: Network, trace: ModuleTrace, run: Run) -> list[ModuleLayer]:
    """Return the layers of all stacks, in the order in which they run.

    A layer that cannot be dropped has the reason in its `obstacle`. `run` returns a network's
    outputs for one fixed batch, and is used to test each stack: removing its droppable layers must
    give the same outputs as running them and passing their inputs on. If it does not, no layer of
    that stack can be dropped.
    """
    layers: list[ModuleLayer] = []
    for stack in _stacks(network.module, "", trace):
        found = [_layer(network, trace, path) for path in stack.paths]
        droppable = [layer for layer in found if not layer.obstacle]
        if droppable and not _survives_trial(network, droppable, run):
            found = [replace(layer, obstacle=layer.obstacle or _TRIAL_FAILED) for layer in found]
        layers += found
    return sorted(layers, key=lambda layer: trace.calls_of[layer.path][0].start)


@dataclass(frozen=True)
class _Stack:
    """A list of similar modules, in which tensors that depend on the model's input are added."""

    paths: Sequence[str]
    additions: frozenset[int]
    """The indices of those additions among the ops of the trace."""


def _stacks(module: nn.Module, path: str, trace: ModuleTrace) -> list[_Stack]:
    """Find the stacks in the module at `path`.

    A list whose additions all lie in stacks nested in it, such as a ResNet's list of stages, is not
    a stack itself. The nested stacks are returned instead.
    """
    children = {f"{path}.{name}".lstrip("."): child for name, child in module.named_children()}
    inner = [stack for at, child in children.items() for stack in _stacks(child, at, trace)]
    is_alike = len({type(child) for child in children.values()}) == 1 or all(
        isinstance(child, GradientCheckpointingLayer) for child in children.values()
    )
    if not (isinstance(module, nn.ModuleList | nn.Sequential) and is_alike):
        return inner
    additions = [set(_additions(trace, at)) for at in children]
    stack = _Stack(list(children), frozenset[int]().union(*additions))
    has_further_additions = stack.additions.difference(*(other.additions for other in inner))
    is_run = all(at in trace.calls_of for at in children)
    return [stack] if is_run and has_further_additions else inner


def _additions(trace: ModuleTrace, path: str) -> Iterator[int]:
    for call in trace.calls_of.get(path, []):
        for operation in trace.operations[call.start : call.stop]:
            terms = [x for x in operation.inputs if x.sources]
            if operation.name in ADDITIONS and len(terms) == 2 and terms[0].shape == terms[1].shape:
                yield operation.time


def _layer(network: Network, trace: ModuleTrace, path: str) -> ModuleLayer:
    names = [name for at, name in network.name_of.items() if is_within(at, path)]
    # The stored names may differ from the paths, but they too hold the layer's number.
    numbered = re.match(rf"(.*\.)?{re.escape(path.rpartition('.')[2])}\b", common_parent(names))
    name = numbered[0] if numbered else path
    tensors = frozenset(names).union(other for other in network.stored if is_within(other, name))
    call, *further_calls = trace.calls_of[path]
    paths = [at for stored in names for at in network.paths_of[stored]]
    if further_calls or not all(is_within(at, path) for at in paths):
        obstacle = "its weights are shared with other layers"
    elif not (call.input and call.outputs) or call.input.shape != call.outputs[0].shape:
        obstacle = "its output has another shape than its input"
    elif not _is_added(call.input, call):
        obstacle = "its skip connection is not the identity"
    elif not call.is_replaceable or (passthrough := _passthrough(call)) is None:
        obstacle = "it computes something that later layers read, such as position biases"
    else:
        return ModuleLayer(name, tensors, path=path, passthrough=passthrough)
    return ModuleLayer(name, tensors, obstacle, path=path, passthrough=Passthrough(None))


def _is_added(value: TracedTensor, call: ModuleCall) -> bool:
    """Whether `value` reaches an addition inside the call unchanged."""
    return any(
        reader.name in ADDITIONS or (reader.name in COPIES and _is_added(reader.outputs[0], call))
        for reader in value.readers
        if call.holds(reader)
    )


def _passthrough(call: ModuleCall) -> Passthrough | None:
    """Return a replacement for the call that only returns its arguments, the input first.

    Return None if the call has a further output that is used later and is not one of its arguments.
    """
    argument_of: dict[TracedTensor, int | str] = {}
    pending = [(key, x) for key, x in call.arguments.items() if isinstance(x, TracedTensor)]
    while pending:
        key, value = pending.pop()
        argument_of[value] = key
        pending += [(key, op.outputs[0]) for op in value.readers if op.name == RETURN]
    argument_of[call.outputs[0]] = next(iter(call.arguments))
    if any(value not in argument_of and _is_used(value) for value in call.outputs):
        return None

    def source(value: TracedTensor) -> Passthrough.Argument | None:
        return Passthrough.Argument(argument_of[value]) if value in argument_of else None

    return Passthrough(map_tensors(source, call.result, TracedTensor))


def _is_used(value: TracedTensor) -> bool:
    return any(op.name != RETURN or _is_used(op.outputs[0]) for op in value.readers)


def _survives_trial(network: Network, layers: Sequence[ModuleLayer], run: Run) -> bool:
    try:
        expected = run(network_skipping(network, layers))
        return agree(run(network_without(network, layers)), expected, run(network))
    except PrunerError:
        return False
