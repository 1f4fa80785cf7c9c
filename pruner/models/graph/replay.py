"""Runs a graph in steps, with the dense and with the pruned weights side by side.

Each step runs a subgraph on every batch. It starts from the *frontier*: the tensors that earlier
steps have computed and that later ones still need. Their values wait on disk. So each op runs once
for the dense model and once for the pruned one, however deep the model is.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.models.graph.graph import Graph, Overrides, Subgraph

Tensors = list[tf.Tensor]


class ReplayStep(NamedTuple):
    wanted: Tensors
    """The tensors whose values the step yields."""
    changed: Tensors
    """The weights that are pruned after it. Until then, nothing that depends on them is stored."""


class GraphReplay:
    """One pass through `steps`, from a model's inputs towards its outputs."""

    def __init__(self, graph: Graph, steps: Sequence[ReplayStep], batches: DiskList) -> None:
        self._graph, self._steps = graph, steps
        self._steps_done = 0
        self._references = _ReferenceCounts(x for step in steps for x in step.wanted)
        self._last_change = latest_sources([step.changed for step in steps])
        self._overrides: dict[str, tf.Variable] = {}
        self._frontier = graph.inputs
        self._batches: Iterable[tuple[Any, Any]] = (
            (tf.nest.flatten(batch), None) for batch in batches
        )
        self._disk_lists: list[DiskList] = []
        self._input_dependent = downstream(graph.inputs)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        """Give a weight other values in the pruned model, for all later steps."""
        self._overrides[name] = self._graph.override(name, values)

    def advance(self, number: int) -> Iterator[tuple[Tensors, Tensors]]:
        """For each batch, yield the wanted tensors of a step in the dense and in the pruned model.

        Steps must be asked for in order, but any may be left out.
        """
        wanted, frontier = self._steps[number].wanted, self._next_frontier(number)
        run = Subgraph(self._graph, self._frontier, [wanted, frontier])
        stored = DiskList()
        self._disk_lists.append(stored)
        for dense_start, pruned_start in self._batches:
            dense, dense_stop = _call(run, dense_start, {})
            pruned, pruned_stop = dense, None
            if self._overrides:
                pruned, pruned_stop = _call(run, pruned_start or dense_start, self._overrides)
            stored.append((dense_stop, pruned_stop))
            yield dense, pruned
        self._frontier, self._batches = frontier, stored
        while len(self._disk_lists) > 1:
            self._disk_lists.pop(0).close()

    def close(self) -> None:
        for stored in self._disk_lists:
            stored.close()

    def _next_frontier(self, number: int) -> Tensors:
        """Return the tensors to store after a step: those that are final and still needed."""
        known = {x.name: x for x in self._frontier}
        computed = [x for x in _upstream(self._steps[number].wanted, known) if x.name not in known]
        for op in dict.fromkeys(x.op for x in computed):
            is_final = op in self._input_dependent and self._last_change.get(op, -1) < number
            if is_final and _can_be_stored(op):
                known |= {x.name: x for x in op.outputs}
                self._references.mark_computed(op)
        for step in self._steps[self._steps_done : number + 1]:
            self._references.release(step.wanted)
        self._steps_done = number + 1
        return [x for x in known.values() if x in self._references]


class _ReferenceCounts:
    """Counts the steps and ops that still need each tensor.

    With these counts, finding the frontier takes time only for the ops of the current step.
    """

    def __init__(self, wanted: Iterable[tf.Tensor]) -> None:
        self._counts: Counter[str] = Counter()
        self._pending: set[tf.Operation] = set()
        waiting = list(wanted)
        while waiting:
            x = waiting.pop()
            self._counts[x.name] += 1
            if x.op not in self._pending:
                self._pending.add(x.op)
                waiting.extend(_dependencies(x.op))

    def __contains__(self, x: tf.Tensor) -> bool:
        return self._counts[x.name] > 0

    def mark_computed(self, op: tf.Operation) -> None:
        """Note that an op's outputs are stored, so that it no longer needs its inputs."""
        self.release(self._finish(op))

    def release(self, tensors: Iterable[tf.Tensor]) -> None:
        """Drop one reference to each tensor, and those of any op that is then not needed."""
        waiting = list(tensors)
        while waiting:
            x = waiting.pop()
            self._counts[x.name] -= 1
            if not any(output in self for output in x.op.outputs):
                waiting.extend(self._finish(x.op))

    def _finish(self, op: tf.Operation) -> Tensors:
        """Return the tensors that an op needed, or none if it was finished before."""
        if op not in self._pending:
            return []
        self._pending.remove(op)
        return _dependencies(op)


def latest_sources(sources: Sequence[Tensors]) -> dict[tf.Operation, int]:
    """For each op, return the index of the last of `sources` that it depends on."""
    latest: dict[tf.Operation, int] = {}
    for index in reversed(range(len(sources))):
        latest |= dict.fromkeys(downstream(sources[index], latest), index)
    return latest


def downstream(
    tensors: Iterable[tf.Tensor], beyond: Collection[tf.Operation] = ()
) -> set[tf.Operation]:
    """Return the ops that depend on any of `tensors`. The search stops at the ops in `beyond`."""
    found, waiting = set(), list(tensors)
    while waiting:
        for op in waiting.pop().consumers():
            if op not in found and op not in beyond:
                found.add(op)
                waiting.extend(op.outputs)
    return found


def _upstream(tensors: Iterable[tf.Tensor], known: Collection[str]) -> list[tf.Tensor]:
    """Return `tensors` and all that they depend on. The search stops at the names in `known`."""
    found, waiting = {}, list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in found:
            found[tensor.name] = tensor
            if tensor.name not in known:
                waiting.extend(_dependencies(tensor.op))
    return list(found.values())


def _can_be_stored(op: tf.Operation) -> bool:
    return not any(output.dtype in (tf.resource, tf.variant) for output in op.outputs)


def _dependencies(op: tf.Operation) -> list[tf.Tensor]:
    """Return the inputs of an op, and those of the ops that it has a control dependency on."""
    return [*op.inputs, *(tensor for check in op.control_inputs for tensor in _dependencies(check))]


def _call(run: Subgraph, start: Sequence[Any], overrides: Overrides) -> tuple[Tensors, list[Any]]:
    wanted, stop = run(start, overrides)
    return wanted, [np.asarray(tensor) for tensor in stop]
