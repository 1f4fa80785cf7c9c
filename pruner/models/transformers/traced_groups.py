"""Finds groups of neurons or heads whose number config.json cannot change, such as BERT's heads.

They are found in a trace of a forward pass. A kernel's inputs form a candidate group if they come
from kernels whose outputs reach no other kernel.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from pruner.models.transformers.config_widths import HEAD_COUNT
from pruner.models.transformers.forms import linear_form
from pruner.models.transformers.group_members import Candidate, Member, member_at
from pruner.models.transformers.network import (
    Network,
    common_parent,
    integer_attributes,
    is_within,
)
from pruner.models.transformers.tracing import ModuleCall, ModuleTrace, TracedOp, TracedTensor
from pruner.weights.groups import Part

_FUSED_ATTENTION = "scaled_dot_product_attention"
_PRODUCTS = {"matmul", "__matmul__", "bmm", "einsum"}
_LAYER_NUMBER = re.compile(r"\.\d+(?=\.)")
_WIDTH = re.compile(r"(all_head|split|hidden|intermediate|inner|embed|proj\w*)_(size|dim)|\bdim$")


def traced_candidates(
    network: Network, trace: ModuleTrace, taken: Collection[str]
) -> list[list[Candidate]]:
    """Return the candidate groups, in one list for each position within the repeated layers.

    For example, one list holds the attention heads of every layer. `taken` holds the module paths
    of the kernels whose inputs are known to be a group already, and those are left out.
    """
    calls = {path: calls for path, calls in trace.calls_of.items() if _is_dense(network, path)}
    producers_of = _nearest_producers(trace, calls)
    sources = {
        path: frozenset[str]().union(*(producers_of.get(call.input, ()) for call in of_path))
        for path, of_path in calls.items()
    }
    reader_counts = Counter(path for producers in sources.values() for path in producers)
    kinds: dict[str, list[Candidate]] = {}
    for reader, producers in sources.items():
        is_closed = producers and all(reader_counts[path] == 1 for path in producers)
        # Only the repeated layers are worth cutting, not a classifier's one hidden layer.
        is_in_layer = re.search(r"\d", common_parent([reader, *producers]))
        if is_closed and is_in_layer and reader not in producers and reader not in taken:
            ordered = sorted((calls[path][0] for path in producers), key=lambda call: call.start)
            if candidate := _candidate(network, trace, ordered, calls[reader][0]):
                kinds.setdefault(_LAYER_NUMBER.sub("", reader), []).append(candidate)
    return list(kinds.values())


def _is_dense(network: Network, path: str) -> bool:
    """Whether the module is a product that mixes all its inputs, with a kernel that is not tied."""
    form = linear_form(network.module.get_submodule(path))
    name = network.name_of.get(f"{path}.weight")
    return bool(form and form.groups == 1 and name and len(network.paths_of[name]) == 1)


def _nearest_producers(
    trace: ModuleTrace, calls: dict[str, list[ModuleCall]]
) -> dict[TracedTensor | None, frozenset[str]]:
    """Map each tensor to the kernels whose outputs reach it through no other kernel."""
    producers: dict[TracedTensor | None, frozenset[str]] = {
        call.outputs[0]: frozenset([path]) for path, of_path in calls.items() for call in of_path
    }
    for operation in trace.operations:
        merged = frozenset[str]().union(*(producers.get(x, ()) for x in operation.inputs))
        for output in operation.outputs:
            producers.setdefault(output, merged)
    return producers


def _candidate(
    network: Network, trace: ModuleTrace, producers: Sequence[ModuleCall], reader: ModuleCall
) -> Candidate | None:
    def kernel_axis(call: ModuleCall, part: Part) -> Member:
        members = (member_at(network, f"{call.path}.weight", axis) for axis in (0, 1))
        return next(member for member in members if member.part == part)

    produced = [kernel_axis(call, "produces") for call in producers]
    read = kernel_axis(reader, "reads")
    between = range(producers[0].start, reader.start)
    head_size = _head_size(trace.operations[between.start : between.stop])
    sizes = {member.size for member in (*produced, read)}
    width = min(sizes) // (head_size or 1)
    if width < 2 or any(size % width for size in sizes):
        return None
    head_counts = {width, read.size // head_size} if head_size else set()

    parent = common_parent([call.path for call in (*producers, reader)])
    kernels = {member.path for member in (*produced, read)}
    carried = list(_carried(network, trace, parent, between, sizes | head_counts, kernels))
    attributes = tuple(
        (path, name)
        for (path, name), value in integer_attributes(network.module, parent).items()
        if (value in head_counts and HEAD_COUNT.search(name))
        or (value in sizes and _WIDTH.search(name))
    )
    return Candidate([*produced, *carried, read], width, attributes, head_size is not None)


def _head_size(operations: Sequence[TracedOp]) -> int | None:
    """Return the last size of what attention gives, or None if these ops hold no attention."""
    follows_softmax = False
    for operation in operations:
        if operation.name == _FUSED_ATTENTION or (follows_softmax and operation.name in _PRODUCTS):
            return operation.outputs[0].shape[-1]
        follows_softmax |= operation.name == "softmax"
    return None


def _carried(
    network: Network,
    trace: ModuleTrace,
    parent: str,
    between: range,
    sizes: Collection[int],
    kernels: Collection[str],
) -> Iterator[Member]:
    """Yield the biases, norms and depthwise kernels that are read at the times `between`."""
    for path, name in network.name_of.items():
        if is_within(path, parent) and path not in kernels:
            axes = [axis for axis, size in enumerate(network.stored[name].shape) if size in sizes]
            is_read = any(reader.time in between for reader in trace.weights[path].readers)
            if axes and is_read and network.stored[name].is_floating_point():
                member = member_at(network, path, axes[0])
                if member.part == "carries":
                    yield member
