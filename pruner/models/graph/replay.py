"""Runs a traced model a stretch at a time, dense and pruned side by side.

Each stretch starts from the tensors at which the last one stopped, which wait on disk. So each
op runs once for either model, however deep the model is.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.models.graph.graph import Graph, Overrides, Subgraph

Tensors = list[tf.Tensor]


class Step(NamedTuple):
    wanted: Tensors
    changed: Tensors
    """The weights that are pruned after it. Until then, nothing that depends on them is stored."""


class Replay:
    """One walk from a model's inputs towards its outputs."""

    def __init__(self, graph: Graph, steps: Sequence[Step], batches: DiskList) -> None:
        self._graph, self._steps = graph, steps
        self._passed = 0
        self._demand = _Demand(x for step in steps for x in step.wanted)
        self._last_change = latest_sources([step.changed for step in steps])
        self._overrides: dict[str, tf.Variable] = {}
        self._frontier = graph.inputs
        self._batches: Iterable[tuple[Any, Any]] = (
            (tf.nest.flatten(batch), None) for batch in batches
        )
        self._spools: list[DiskList] = []
        self._varying = downstream(graph.inputs)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        self._overrides[name] = self._graph.override(name, values)

    def advance(self, number: int) -> Iterator[tuple[Tensors, Tensors]]:
        """Yield what a step wants of each batch, in the dense and in the pruned model.

        Steps come in order, and any may be left out.
        """
        wanted, frontier = self._steps[number].wanted, self._next_frontier(number)
        run = Subgraph(self._graph, self._frontier, [wanted, frontier])
        spool = DiskList()
        self._spools.append(spool)
        for dense_start, pruned_start in self._batches:
            dense, dense_stop = _call(run, dense_start, {})
            pruned, pruned_stop = dense, None
            if self._overrides:
                pruned, pruned_stop = _call(run, pruned_start or dense_start, self._overrides)
            spool.append((dense_stop, pruned_stop))
            yield dense, pruned
        self._frontier, self._batches = frontier, spool
        while len(self._spools) > 1:
            self._spools.pop(0).close()

    def close(self) -> None:
        for spool in self._spools:
            spool.close()

    def _next_frontier(self, number: int) -> Tensors:
        """Of the tensors that are known after a step, those that later ones start from."""
        known = {x.name: x for x in self._frontier}
        computed = [x for x in _upstream(self._steps[number].wanted, known) if x.name not in known]
        for op in dict.fromkeys(x.op for x in computed):
            is_final = op in self._varying and self._last_change.get(op, -1) < number
            if is_final and _can_be_stored(op):
                known |= {x.name: x for x in op.outputs}
                self._demand.meet(op)
        for step in self._steps[self._passed : number + 1]:
            self._demand.withdraw(step.wanted)
        self._passed = number + 1
        return [x for x in known.values() if x in self._demand]


class _Demand:
    """Counts who still needs each tensor, so that no step has to look at the rest of the model."""

    def __init__(self, wanted: Iterable[tf.Tensor]) -> None:
        self._counts: Counter[str] = Counter()
        self._pending: set[tf.Operation] = set()
        waiting = list(wanted)
        while waiting:
            x = waiting.pop()
            self._counts[x.name] += 1
            if x.op not in self._pending:
                self._pending.add(x.op)
                waiting.extend(_needs(x.op))

    def __contains__(self, x: tf.Tensor) -> bool:
        return self._counts[x.name] > 0

    def meet(self, op: tf.Operation) -> None:
        """Note that an op's outputs are known, so that it need not run again."""
        self.withdraw(self._retire(op))

    def withdraw(self, tensors: Iterable[tf.Tensor]) -> None:
        waiting = list(tensors)
        while waiting:
            x = waiting.pop()
            self._counts[x.name] -= 1
            if not any(output in self for output in x.op.outputs):
                waiting.extend(self._retire(x.op))

    def _retire(self, op: tf.Operation) -> Tensors:
        if op not in self._pending:
            return []
        self._pending.remove(op)
        return _needs(op)


def latest_sources(sources: Sequence[Tensors]) -> dict[tf.Operation, int]:
    """For each op, the index of the last of `sources` that it depends on."""
    latest: dict[tf.Operation, int] = {}
    for index in reversed(range(len(sources))):
        latest |= dict.fromkeys(downstream(sources[index], latest), index)
    return latest


def downstream(
    tensors: Iterable[tf.Tensor], beyond: Collection[tf.Operation] = ()
) -> set[tf.Operation]:
    """The ops that depend on any of `tensors`, without going into those of `beyond`."""
    found, waiting = set(), list(tensors)
    while waiting:
        for op in waiting.pop().consumers():
            if op not in found and op not in beyond:
                found.add(op)
                waiting.extend(op.outputs)
    return found


def _upstream(tensors: Iterable[tf.Tensor], known: Collection[str]) -> list[tf.Tensor]:
    """`tensors` and all that is needed to compute them, looking no further back than `known`."""
    found, waiting = {}, list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in found:
            found[tensor.name] = tensor
            if tensor.name not in known:
                waiting.extend(_needs(tensor.op))
    return list(found.values())


def _can_be_stored(op: tf.Operation) -> bool:
    return not any(output.dtype in (tf.resource, tf.variant) for output in op.outputs)


def _needs(op: tf.Operation) -> list[tf.Tensor]:
    return [*op.inputs, *(tensor for check in op.control_inputs for tensor in _needs(check))]


def _call(run: Subgraph, start: Sequence[Any], overrides: Overrides) -> tuple[Tensors, list[Any]]:
    wanted, stop = run(start, overrides)
    return wanted, [np.asarray(tensor) for tensor in stop]
