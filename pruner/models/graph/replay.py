"""Runs a traced model a stretch at a time, dense and pruned side by side.

Each stretch starts from the tensors at which the last one stopped, which wait on disk. So each
op runs once for either model, however deep the model is.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from pruner.errors import PrunerError
from pruner.models.errors import cause_of
from pruner.models.spool import Spool

Values = list[tf.Tensor]


@dataclass(frozen=True)
class Graph:
    """A model's forward pass, as one flat graph."""

    function: Any
    """From `tf.compat.v1.wrap_function`, so that parts of it can be run."""
    inputs: list[tf.Tensor]
    """In the order of a flattened batch."""
    variables: Mapping[str, tf.Variable]

    def weight(self, name: str) -> tf.Tensor:
        """The tensor that stands for a variable in the graph."""
        return self.function.graph.capture(self.variables[name].handle)


class Replay:
    """One walk from a model's inputs towards its outputs."""

    def __init__(self, graph: Graph, batches: Spool) -> None:
        self._graph = graph
        self._stand_ins: dict[int, tf.Variable] = {}
        self._frontier = graph.inputs
        self._batches: Iterable[tuple[Any, Any]] = (
            (tf.nest.flatten(batch), None) for batch in batches
        )
        self._spools: list[Spool] = []
        self._varying = downstream(graph.inputs)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        variable = self._graph.variables[name]
        self._stand_ins[id(variable.handle)] = tf.Variable(tf.cast(values, variable.dtype))

    def advance(
        self,
        wanted: Sequence[tf.Tensor],
        later: Sequence[tf.Tensor],
        unsettled: Sequence[tf.Tensor],
    ) -> Iterator[tuple[Values, Values]]:
        """Yield, for each batch, the values of `wanted` in the dense and in the pruned model.

        `later` is all that further calls will want. Nothing that depends on the `unsettled`
        variables is stored, because they have yet to be pruned.
        """
        frontier = self._next_frontier(wanted, later, unsettled)
        run = self._graph.function.prune(self._frontier, [list(wanted), frontier])
        own = list(run.captured_inputs)
        substituted = [getattr(self._stand_ins.get(id(x)), "handle", x) for x in own]
        spool = Spool()
        self._spools.append(spool)
        for dense_start, pruned_start in self._batches:
            dense, dense_stop = _call(run, own, dense_start)
            pruned, pruned_stop = dense, None
            if self._stand_ins:
                pruned, pruned_stop = _call(run, substituted, pruned_start or dense_start)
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
        known = at_hand | {
            tensor.name
            for tensor in _upstream(wanted, at_hand)
            if final(tensor.op) and tensor.dtype not in (tf.resource, tf.variant)
        }
        return [tensor for tensor in _upstream(later, known) if tensor.name in known]


def downstream(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that depend on any of `tensors`."""
    found, waiting = set(), list(tensors)
    while waiting:
        for op in waiting.pop().consumers():
            if op not in found:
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


def _needs(op: tf.Operation) -> list[tf.Tensor]:
    return [*op.inputs, *(tensor for check in op.control_inputs for tensor in _needs(check))]


def _call(run: Any, variables: Values, start: Sequence[Any]) -> tuple[Values, list[Any]]:
    run.set_external_captures(variables)
    try:
        wanted, stop = run(*map(tf.convert_to_tensor, start))
    except tf.errors.InvalidArgumentError as error:
        raise PrunerError(f"the model fails on the calibration data: {cause_of(error)}") from error
    return wanted, [np.asarray(tensor) for tensor in stop]
