"""Finds the sites of a traced network, and gathers them into stages."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from pruner.models.linear import Projection
from pruner.models.protocol import LinearOp, ParallelOps
from pruner.models.transformers.feeding import Arguments
from pruner.models.transformers.forms import linear_form
from pruner.models.transformers.network import Network
from pruner.models.transformers.padding import Rows, rows_of
from pruner.models.transformers.sums import Sequel, sequel_of
from pruner.models.transformers.tracing import RETURN, Call, Trace, Value


@dataclass(frozen=True)
class Use:
    """Where a site lies in a trace."""

    site: LinearOp
    path: str
    calls: Sequence[Call]
    rows: Sequence[Rows]
    """One for each call."""
    sum: Sequel | None = None
    gain: torch.Tensor | None = None

    @property
    def start(self) -> int:
        return self.calls[0].start


def find_uses(
    network: Network,
    trace: Trace,
    kernels: Collection[str],
    arguments: Arguments,
    padded: Collection[str],
) -> tuple[list[Use], dict[str, str]]:
    """The uses in the order in which they start, and the obstacle of each other kernel."""
    found = {name: _use_of(name, network, trace, arguments, padded) for name in kernels}
    uses = sorted((use for use in found.values() if isinstance(use, Use)), key=lambda u: u.start)
    return uses, {name: reason for name, reason in found.items() if isinstance(reason, str)}


def stages_of(uses: Sequence[Use], trace: Trace) -> dict[ParallelOps, Use]:
    """Each stage in order, with the use of its first site."""
    latest = _latest_sites(uses, trace)
    gathered: dict[object, list[Use]] = {}
    for use in uses:
        use = _with_sequel(use, latest)
        is_alone = use.sum is not None or use.gain is not None
        key = use.path if is_alone else (use.site.form, *(call.input for call in use.calls))
        gathered.setdefault(key, []).append(use)
    return {tuple(use.site for use in own): own[0] for own in gathered.values()}


def _use_of(
    name: str, network: Network, trace: Trace, arguments: Arguments, padded: Collection[str]
) -> Use | str:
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
        return "the samples do not reach it"
    rows = [call.input and rows_of(call.input, form, arguments, padded) for call in calls]
    if not all(rows):
        return "its inputs cannot be told from padding"
    bias = network.name_of.get(f"{path}.bias")
    bias = bias if bias and len(network.paths_of[bias]) == 1 else None
    parts = _parts_of(calls[0].outputs[0]) if isinstance(form, Projection) else 1
    site = LinearOp(name, bias, form, parts)
    return Use(site, path, calls, [own for own in rows if own])


def _parts_of(output: Value) -> int:
    while [reader.name for reader in output.readers] == [RETURN]:
        output = output.readers[0].outputs[0]
    if [reader.name for reader in output.readers] not in (["split"], ["chunk"]):
        return 1
    widths = [part.shape[-1] for part in output.readers[0].outputs]
    return len(widths) if set(widths) == {output.shape[-1] / len(widths)} else 1


def _with_sequel(use: Use, latest: dict[Value, int]) -> Use:
    if len(use.calls) > 1:
        return use
    sequel = sequel_of(use.calls[0].outputs[0], use.site.form)
    if sequel.skip and use.site.form.groups == 1 and latest.get(sequel.skip, -1) < use.start:
        return replace(use, sum=sequel, gain=sequel.gain)
    return replace(use, gain=sequel.gain) if sequel.has_batch_norm else use


def _latest_sites(uses: Sequence[Use], trace: Trace) -> dict[Value, int]:
    """For each value, the start of the last site whose kernel it depends on."""
    latest = {trace.weights[f"{use.path}.weight"]: use.start for use in uses}
    for operation in trace.operations:
        start = max((latest.get(value, -1) for value in operation.inputs), default=-1)
        latest.update(dict.fromkeys(operation.outputs, start))
    return latest
