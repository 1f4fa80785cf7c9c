"""Orders the sites of a graph into stages, and replays it from one to the next."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.models.graph.graph import Graph
from pruner.models.graph.replay import Replay, Step, downstream, latest_sources
from pruner.models.protocol import LayerInputs, LinearOp, ParallelOps

_SUMS = ("AddV2", "Add", "AddN")


@dataclass(frozen=True)
class Use:
    """Where a site lies in a graph."""

    site: LinearOp
    inputs: Sequence[tf.Tensor]
    """One for each time that it is applied."""
    output: tf.Tensor | None
    """Its product with the bias added, if it is applied once and that tensor is known."""


class GraphPass:
    """A `Walk` over `uses`, which are in the order in which the graph reaches them."""

    def __init__(
        self,
        graph: Graph,
        uses: Sequence[Use],
        obstacles: Mapping[str, str],
        batches: DiskList,
        owns_batches: bool = False,
    ) -> None:
        self.obstacles = obstacles
        self._tensors = _stages_of(graph, uses)
        self.order = list(self._tensors)
        self._numbers = {stage: number for number, stage in enumerate(self.order)}
        steps = [
            Step(_flat(seen), [graph.weight(site.kernel) for site in stage])
            for stage, seen in self._tensors.items()
        ]
        self._replay = Replay(graph, steps, batches)
        self._own_batches = batches if owns_batches else None

    def observe(self, stage: ParallelOps) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        wanted = self._tensors[stage]

        def as_seen(values: Sequence[tf.Tensor]) -> LayerInputs:
            rest = iter(values[len(wanted.inputs) :])
            skip, gain = (None if x is None else next(rest) for x in (wanted.skip, wanted.gain))
            return LayerInputs(values[: len(wanted.inputs)], skip, gain)

        for dense, pruned in self._replay.advance(self._numbers[stage]):
            seen = as_seen(dense)
            yield seen, seen if pruned is dense else as_seen(pruned)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        self._replay.substitute(name, values)

    def close(self) -> None:
        self._replay.close()
        if self._own_batches is not None:
            self._own_batches.close()


def _stages_of(graph: Graph, uses: Sequence[Use]) -> dict[ParallelOps, LayerInputs]:
    """Each stage, with the tensors that it sees."""
    sites: dict[object, list[LinearOp]] = {}
    tensors, varying = {}, downstream(graph.inputs)
    latest = latest_sources([[graph.weight(use.site.kernel)] for use in uses])
    for index, use in enumerate(uses):
        form, skip, gain = use.site.form, None, None
        if use.output is not None and form.outputs_last and form.groups == 1:
            skip, gain = _sum_after(use.output, varying)
        if skip is not None and latest.get(skip.op, -1) >= index:
            skip = None  # It is not final yet, so the later of the two terms makes up for this one.
        alone = skip is not None or gain is not None
        key = use.site.kernel if alone else (form, *(x.name for x in use.inputs))
        sites.setdefault(key, []).append(use.site)
        tensors[key] = LayerInputs(use.inputs, skip, gain)
    return {tuple(sites[key]): seen for key, seen in tensors.items()}


def _sum_after(
    output: tf.Tensor, varying: Collection[tf.Operation]
) -> tuple[tf.Tensor | None, tf.Tensor | None]:
    """The skip and the gain, where all that reads `output` is `gain * output + constant + skip`."""
    gain, outputs = None, output.shape[-1]
    while len(readers := [op for op in output.consumers() if op.type != "Shape"]) == 1:
        op = readers[0]
        if op.type not in (*_SUMS, "Identity", "Mul") or len(op.inputs) > 2:
            break
        other = op.inputs[-1] if op.inputs[0] is output else op.inputs[0]
        if op.type in _SUMS and other.shape == output.shape:
            return other, gain
        if op.type != "Identity" and other.op in varying:
            break
        if op.type == "Mul":
            per_output = other.shape.num_elements() == other.shape[-1:].num_elements() == outputs
            if gain is not None or not per_output:
                break
            gain = other
        output = op.outputs[0]
    return None, gain


def _flat(seen: LayerInputs) -> list[tf.Tensor]:
    return [*seen.inputs, *(x for x in (seen.skip, seen.gain) if x is not None)]
