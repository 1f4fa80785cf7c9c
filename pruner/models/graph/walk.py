"""Orders the sites of a graph into stages, and replays it from one to the next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from pruner.models.graph.replay import Graph, Replay, downstream
from pruner.models.protocol import Seen, Site, Stage
from pruner.models.spool import Spool


@dataclass(frozen=True)
class Use:
    """Where a site lies in a graph."""

    site: Site
    inputs: Sequence[tf.Tensor]
    """One for each time that it is applied."""
    output: tf.Tensor | None
    """Its product with the bias added, if it is applied once and that tensor is known."""


class GraphWalk:
    """A `Walk` over `uses`, which are in the order in which the graph reaches them."""

    def __init__(
        self, graph: Graph, uses: Sequence[Use], obstacles: Mapping[str, str], batches: Spool
    ) -> None:
        self.obstacles = obstacles
        self._graph = graph
        self._replay = Replay(graph, batches)
        self._tensors = _stages_of(graph, uses)
        self.stages = list(self._tensors)

    def observe(self, stage: Stage) -> Iterator[tuple[Seen, Seen]]:
        waiting = self.stages[self.stages.index(stage) :]
        unsettled = [self._graph.weight(site.kernel) for own in waiting for site in own]
        later = [tensor for own in waiting[1:] for tensor in _flat(self._tensors[own])]
        wanted = self._tensors[stage]

        def as_seen(values: Sequence[tf.Tensor]) -> Seen:
            return Seen(values) if wanted.skip is None else Seen(values[:-1], values[-1])

        for dense, pruned in self._replay.advance(_flat(wanted), later, unsettled):
            seen = as_seen(dense)
            yield seen, seen if pruned is dense else as_seen(pruned)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        self._replay.substitute(name, values)

    def close(self) -> None:
        self._replay.close()


def _stages_of(graph: Graph, uses: Sequence[Use]) -> dict[Stage, Seen]:
    """Each stage, with the tensors that it sees."""
    sites: dict[object, list[Site]] = {}
    tensors = {}
    for index, use in enumerate(uses):
        form, skip = use.site.form, None
        if use.output is not None and form.outputs_last and form.groups == 1:
            unsettled = [graph.weight(later.site.kernel) for later in uses[index:]]
            skip = _added_to(use.output, unsettled)
        key = (form, *(x.name for x in use.inputs)) if skip is None else use.site.kernel
        sites.setdefault(key, []).append(use.site)
        tensors[key] = Seen(use.inputs, skip)
    return {tuple(sites[key]): seen for key, seen in tensors.items()}


def _added_to(output: tf.Tensor, unsettled: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """The other term, if `output` is only added to something that is final by then."""
    readers = [op for op in output.consumers() if op.type != "Shape"]
    if [op.type for op in readers] != ["AddV2"]:
        return None
    other = readers[0].inputs[readers[0].inputs[0] is output]
    return other if other.shape == output.shape and other.op not in downstream(unsettled) else None


def _flat(seen: Seen) -> list[tf.Tensor]:
    return [*seen.inputs] if seen.skip is None else [*seen.inputs, seen.skip]
