"""The layer-by-layer calibration pass of a model that was traced into a graph."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from pruner.data.disk_list import DiskList
from pruner.models.graph.gradients import OpOutputs, output_gradients, padding_that_counts
from pruner.models.graph.graph import Graph
from pruner.models.graph.padding import find_masks, mask_of_rows, without_padding
from pruner.models.graph.replay import GraphReplay, ReplayStep, downstream, latest_sources
from pruner.models.protocol import Directions, LayerInputs, LinearOp, ParallelOps

SUMS = ("AddV2", "Add", "AddN")

Masks = Sequence[tf.Tensor | None]


@dataclass(frozen=True)
class GraphLinearOp:
    """A linear op, with its tensors in a graph."""

    linear_op: LinearOp
    inputs: Sequence[tf.Tensor]
    """One for each time that the kernel is applied."""
    output: tf.Tensor | None
    """The product plus the bias, if the kernel is applied once and that tensor is known."""
    masks: Masks
    """For each input, the mask that `without_padding` takes, or None if none is known."""
    products: Sequence[tf.Tensor]
    """For each input, the result before any activation, if all of those are known."""


class GraphPass:
    """A `SequentialPass` over `graph_ops`, which are in the order in which the graph runs them."""

    def __init__(
        self,
        graph: Graph,
        graph_ops: Sequence[GraphLinearOp],
        obstacles: Mapping[str, str],
        batches: DiskList,
        owns_batches: bool = False,
    ) -> None:
        self.obstacles = obstacles
        graph_ops = _with_ignored_padding(graph, graph_ops, batches)
        self._tensors = _group_parallel_ops(graph, graph_ops)
        self.order = list(self._tensors)
        masks = {graph_op.linear_op: graph_op.masks for graph_op in graph_ops}
        self._masks = {ops: masks[ops[0]] for ops in self.order}
        self._numbers = {ops: number for number, ops in enumerate(self.order)}
        steps = [
            ReplayStep(
                _flat(inputs, self._masks[ops]),
                [graph.weight(linear_op.kernel) for linear_op in ops],
            )
            for ops, inputs in self._tensors.items()
        ]
        self._replay = GraphReplay(graph, steps, batches)
        self._graph, self._graph_ops, self._batches = graph, graph_ops, batches
        self._batches_to_close = batches if owns_batches else None

    def observe(self, ops: ParallelOps) -> Iterator[tuple[LayerInputs, LayerInputs]]:
        wanted = self._tensors[ops]
        count = len(_flat(wanted))

        def as_layer_inputs(values: Sequence[tf.Tensor], masks: Masks) -> LayerInputs:
            inputs, rest = values[: len(wanted.inputs)], iter(values[len(wanted.inputs) :])
            skip, gain = (None if x is None else next(rest) for x in (wanted.skip, wanted.gain))
            skip = None if skip is None else without_padding(skip, masks[0])
            return LayerInputs(list(map(without_padding, inputs, masks)), skip, gain)

        for dense, pruned in self._replay.advance(self._numbers[ops]):
            # The dense model's masks serve for both, so that their rows correspond.
            mask_values = iter(dense[count:])
            masks = [None if mask is None else next(mask_values) for mask in self._masks[ops]]
            inputs = as_layer_inputs(dense, masks)
            yield inputs, inputs if pruned is dense else as_layer_inputs(pruned, masks)

    def output_gradients(self, directions: Directions) -> Iterator[dict[str, tf.Tensor]]:
        gains = {op: inputs.gain for ops, inputs in self._tensors.items() for op in ops}
        outputs = {
            each.linear_op.kernel: OpOutputs(each.products, each.masks, gains[each.linear_op])
            for each in self._graph_ops
        }
        forms = {op.kernel: op.form for op in gains}
        return output_gradients(self._graph, forms, outputs, self._batches, directions)

    def substitute(self, name: str, values: tf.Tensor) -> None:
        self._replay.substitute(name, values)

    def close(self) -> None:
        self._replay.close()
        if self._batches_to_close is not None:
            self._batches_to_close.close()


def _with_ignored_padding(
    graph: Graph, graph_ops: Sequence[GraphLinearOp], batches: DiskList
) -> list[GraphLinearOp]:
    """Give each op the masks of just that padding which does not affect the model's outputs."""
    found = find_masks(graph)

    def paired(op: GraphLinearOp) -> list[tuple[tf.Tensor, tf.Tensor | None]]:
        form = op.linear_op.form
        return [
            (x, mask_of_rows(found.get(x.name), x, form) if mask is None else mask)
            for x, mask in zip(op.inputs, op.masks, strict=True)
        ]

    pairs_by_op = list(map(paired, graph_ops))
    padded = [(x, mask) for pairs in pairs_by_op for x, mask in pairs if mask is not None]
    # Samples may be sorted by length, so that one end has no padding.
    ends = (batches[index] for index in {0, len(batches) - 1})
    counting = padding_that_counts(graph, found, padded, ends)
    return [
        replace(op, masks=[None if x.name in counting else mask for x, mask in pairs])
        for op, pairs in zip(graph_ops, pairs_by_op, strict=True)
    ]


def _group_parallel_ops(
    graph: Graph, graph_ops: Sequence[GraphLinearOp]
) -> dict[ParallelOps, LayerInputs]:
    """Group the ops that multiply the same rows, and give each group's symbolic inputs."""
    members: dict[object, list[LinearOp]] = {}
    tensors, input_dependent = {}, downstream(graph.inputs)
    latest = latest_sources([[graph.weight(graph_op.linear_op.kernel)] for graph_op in graph_ops])
    for index, graph_op in enumerate(graph_ops):
        form, skip, gain = graph_op.linear_op.form, None, None
        if graph_op.output is not None and form.outputs_last and form.groups == 1:
            skip, gain = _residual_sum_after(graph_op.output, input_dependent)
        if skip is not None and latest.get(skip.op, -1) >= index:
            skip = None  # It depends on a later op, which will be fitted to this sum instead.
        alone = skip is not None or gain is not None
        rows = (x.name for x in (*graph_op.inputs, *graph_op.masks) if x is not None)
        key = graph_op.linear_op.kernel if alone else (form, *rows)
        members.setdefault(key, []).append(graph_op.linear_op)
        tensors[key] = LayerInputs(graph_op.inputs, skip, gain)
    return {tuple(members[key]): inputs for key, inputs in tensors.items()}


def _residual_sum_after(
    output: tf.Tensor, input_dependent: Collection[tf.Operation]
) -> tuple[tf.Tensor | None, tf.Tensor | None]:
    """Return `skip` and `gain`, if `output` is used only in `gain * output + constant + skip`.

    Either is None if the graph has no such term.
    """
    gain, outputs = None, output.shape[-1]
    while len(consumers := [op for op in output.consumers() if op.type != "Shape"]) == 1:
        op = consumers[0]
        if op.type not in (*SUMS, "Identity", "Mul") or len(op.inputs) > 2:
            break
        other = op.inputs[-1] if op.inputs[0] is output else op.inputs[0]
        if op.type in SUMS and other.shape == output.shape:
            return other, gain
        if op.type != "Identity" and other.op in input_dependent:
            break
        if op.type == "Mul":
            per_output = other.shape.num_elements() == other.shape[-1:].num_elements() == outputs
            if gain is not None or not per_output:
                break
            gain = other
        output = op.outputs[0]
    return None, gain


def _flat(inputs: LayerInputs, masks: Masks = ()) -> list[tf.Tensor]:
    return [*inputs.inputs, *(x for x in (inputs.skip, inputs.gain, *masks) if x is not None)]
