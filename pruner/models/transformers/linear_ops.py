"""Finds the linear ops in a trace, and groups those that take the same input.

A linear op is a kernel that is applied as a matrix product, as in a dense layer or a convolution.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from pruner.models.protocol import UNREACHED, LinearOp, ParallelOps
from pruner.models.transformers.arguments import Arguments
from pruner.models.transformers.forms import linear_form
from pruner.models.transformers.network import Network
from pruner.models.transformers.padding import TokenLayout, token_layout
from pruner.models.transformers.residual_paths import ModuleResidualPath, residual_path
from pruner.models.transformers.tracing import ModuleCall, ModuleTrace, TracedTensor


@dataclass(frozen=True)
class ModuleLinearOp:
    """A linear op, with its module's path and its calls in a trace."""

    op: LinearOp
    path: str
    calls: Sequence[ModuleCall]
    layouts: Sequence[TokenLayout]
    """For each call, how the axes of its input correspond to the attention mask."""
    residual: ModuleResidualPath | None = None
    """Set if the op is fitted to the residual sum that its output joins."""
    gain: torch.Tensor | None = None
    """The factor by which the model then multiplies each output, as in a batch norm, if any."""

    @property
    def start(self) -> int:
        return self.calls[0].start


def find_linear_ops(
    network: Network,
    trace: ModuleTrace,
    kernels: Collection[str],
    arguments: Arguments,
    padded: Collection[str],
) -> tuple[list[ModuleLinearOp], dict[str, str]]:
    """Return the linear ops of `kernels` in running order, and why each other kernel has none.

    `arguments` is the batch that was traced. `padded` names the attention masks that mark padding
    in at least one calibration batch.
    """
    found = {name: _linear_op(name, network, trace, arguments, padded) for name in kernels}
    traced_ops = [traced for traced in found.values() if isinstance(traced, ModuleLinearOp)]
    traced_ops.sort(key=lambda traced: traced.start)
    latest = _latest_ops(traced_ops, trace)
    obstacles = {name: reason for name, reason in found.items() if isinstance(reason, str)}
    return [_with_residual(traced, latest) for traced in traced_ops], obstacles


def parallel_ops(traced_ops: Sequence[ModuleLinearOp]) -> dict[ParallelOps, ModuleLinearOp]:
    """Group the ops that take the same input, and so can share their calibration statistics.

    The result maps each group, in running order, to its first op.
    """
    gathered: dict[object, list[ModuleLinearOp]] = {}
    for traced in traced_ops:
        is_alone = traced.residual is not None or traced.gain is not None
        key = traced.path if is_alone else (traced.op.form, *(call.input for call in traced.calls))
        gathered.setdefault(key, []).append(traced)
    return {tuple(traced.op for traced in group): group[0] for group in gathered.values()}


def _linear_op(
    name: str, network: Network, trace: ModuleTrace, arguments: Arguments, padded: Collection[str]
) -> ModuleLinearOp | str:
    paths = network.paths_of.get(name, [])
    if len(paths) != 1:
        return "it is tied to another weight" if paths else "transformers does not use it as stored"
    path, _, attribute = paths[0].rpartition(".")
    module = network.module.get_submodule(path)
    form = linear_form(module)
    if form is None or attribute != "weight":
        return f"{type(module).__name__} cannot be calibrated"
    calls = trace.calls_of.get(path, [])
    for reader in trace.weights[paths[0]].readers:
        if not any(call.holds(reader) for call in calls):
            return "it is used outside its layer"
    if not calls:
        return UNREACHED
    layouts = [call.input and token_layout(call.input, form, arguments, padded) for call in calls]
    if not all(layouts):
        return "its inputs cannot be told from padding"
    bias = network.name_of.get(f"{path}.bias")
    bias = bias if bias and len(network.paths_of[bias]) == 1 else None
    op = LinearOp(name, bias, form)
    return ModuleLinearOp(op, path, calls, [layout for layout in layouts if layout])


def _with_residual(traced: ModuleLinearOp, latest: dict[TracedTensor, int]) -> ModuleLinearOp:
    """Attach the residual sum, if its other term depends only on ops that are pruned earlier."""
    if len(traced.calls) > 1:
        return traced
    residual = residual_path(traced.calls[0].outputs[0], traced.op.form)
    is_final = residual.skip is not None and latest.get(residual.skip, -1) < traced.start
    if is_final and traced.op.form.groups == 1:
        return replace(traced, residual=residual, gain=residual.gain)
    return replace(traced, gain=residual.gain) if residual.has_batch_norm else traced


def _latest_ops(
    traced_ops: Sequence[ModuleLinearOp], trace: ModuleTrace
) -> dict[TracedTensor, int]:
    """Map each tensor to the start time of the last linear op that it depends on."""
    latest = {trace.weights[f"{traced.path}.weight"]: traced.start for traced in traced_ops}
    for operation in trace.operations:
        start = max((latest.get(value, -1) for value in operation.inputs), default=-1)
        latest.update(dict.fromkeys(operation.outputs, start))
    return latest
