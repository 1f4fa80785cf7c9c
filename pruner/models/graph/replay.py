"""Runs a traced model a stretch at a time, dense and pruned side by side.

Each stretch starts from the tensors at which the last one stopped, which wait on disk. So each
op runs once for either model, however deep the model is.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.models.graph.graph import Graph, StandIns, Stretch
from pruner.models.spool import Spool

Tensors = list[tf.Tensor]


class Replay:
    """One walk from a model's inputs towards its outputs."""

    def __init__(self, graph: Graph, batches: Spool) -> None:
        self._graph = graph
        self._stand_ins: dict[str, tf.Variable] = {}
        self._frontier = graph.inputs
        self._batches: Iterable[tuple[Any, Any]] = (
            (tf.nest.flatten(batch), None) for batch in batches
        )
        self._spools: list[Spool] = []
        self._varying = downstream(graph.inputs)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        self._stand_ins[name] = self._graph.stand_in(name, values)

    def advance(
        self,
        wanted: Sequence[tf.Tensor],
        later: Sequence[tf.Tensor],
        unsettled: Sequence[tf.Tensor],
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Yield, for each batch, the values of `wanted` in the dense and in the pruned model.

        `later` is all that further calls will want. Nothing that depends on the `unsettled`
        variables is stored, because they have yet to be pruned.
        """
        frontier = self._next_frontier(wanted, later, unsettled)
        run = Stretch(self._graph, self._frontier, [list(wanted), frontier])
        spool = Spool()
        self._spools.append(spool)
        for dense_start, pruned_start in self._batches:
            dense, dense_stop = _call(run, dense_start, {})
            pruned, pruned_stop = dense, None
            if self._stand_ins:
                pruned, pruned_stop = _call(run, pruned_start or dense_start, self._stand_ins)
            spool.append((dense_stop, pruned_stop))
            yield dense, pruned
        self._frontier, self._batches = frontier, spool
        while len(self._spools) > 1:
            self._spools.pop(0).close()

    def close(self) -> None:
        for spool in self._spools:
            spool.close()

    def _next_frontier(
        self,
        wanted: Sequence[tf.Tensor],
        later: Sequence[tf.Tensor],
        unsettled: Sequence[tf.Tensor],
    ) -> list[tf.Tensor]:
        """The fewest steps back from `later` to tensors that are known once `wanted` is."""
        at_hand = {tensor.name for tensor in self._frontier}
        final = (self._varying - downstream(unsettled)).__contains__
        # An op counts with all of its outputs or none: a graph cannot be fed only some of them.
        known = at_hand | {
            output.name
            for tensor in _upstream(wanted, at_hand)
            if tensor.name not in at_hand and final(tensor.op) and _can_be_stored(tensor.op)
            for output in tensor.op.outputs
        }
        return [tensor for tensor in _upstream(later, known) if tensor.name in known]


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


def _call(run: Stretch, start: Sequence[Any], stand_ins: StandIns) -> tuple[Tensors, list[Any]]:
    wanted, stop = run(start, stand_ins)
    return wanted, [np.asarray(tensor) for tensor in stop]
