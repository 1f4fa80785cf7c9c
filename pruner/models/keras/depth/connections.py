"""Answers questions about how the calls of one functional model are connected."""

from collections import defaultdict
from collections.abc import Sequence

import keras

from pruner.models.keras._internals import nodes_of
from pruner.models.keras.functional import Node


class Connections:
    """Says which calls of one functional model produce, read and depend on each tensor."""

    def __init__(self, graph: keras.Model) -> None:
        self.graph, self.nodes = graph, nodes_of(graph)
        self.producer = {id(y): node for node in self.nodes for y in node.outputs}
        self.readers: dict[int, list[Node]] = defaultdict(list)
        self._tensors = [*graph.inputs, *(y for node in self.nodes for y in node.outputs)]
        self._bit = {id(x): 1 << index for index, x in enumerate(self._tensors)}
        # For each tensor, the bits of itself and of all the tensors that it is computed from.
        self._sources = dict(self._bit)
        for node in self.nodes:
            for x in node.input_tensors:
                self.readers[id(x)].append(node)
                for y in node.outputs:
                    self._sources[id(y)] |= self._sources[id(x)]

    def last_common_source(self, tensors: Sequence[keras.KerasTensor]) -> keras.KerasTensor | None:
        """Return the latest tensor that all of `tensors` are, or are computed from."""
        common = -1
        for x in tensors:
            common &= self._sources[id(x)]
        return self._tensors[common.bit_length() - 1] if common else None

    def between(self, start: keras.KerasTensor, stop: keras.KerasTensor) -> tuple[Node, ...]:
        """Return the calls that depend on `start` and that `stop` depends on."""
        return tuple(
            node
            for node in self.nodes
            if any(self._depends(x, start) for x in node.input_tensors)
            and any(self._depends(stop, y) for y in node.outputs)
        )

    def only_reader(self, x: keras.KerasTensor) -> Node | None:
        readers = self.readers[id(x)]
        is_output = any(x is y for y in self.graph.outputs)
        return readers[0] if len(readers) == 1 and not is_output else None

    def readers_among(self, x: keras.KerasTensor, among: Sequence[Node]) -> list[Node]:
        """Return those of the calls `among` that read `x` directly."""
        return [node for node in among if any(node is reader for reader in self.readers[id(x)])]

    def _depends(self, y: keras.KerasTensor, x: keras.KerasTensor) -> bool:
        return bool(self._sources[id(y)] & self._bit[id(x)])
