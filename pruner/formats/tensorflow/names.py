"""Gives the tensors of a TensorFlow checkpoint their names and roles.

It also finds the moving averages and copies of weights, which must get their weight's mask.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from pruner.errors import PrunerError, refusing
from pruner.formats.tensorflow.bundle import Bundle
from pruner.weights.keras_roles import Weight, describe_paths, with_unique_names
from pruner.weights.name_roles import guess_tensor
from pruner.weights.tensors import TensorInfo

_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_TF1_AVERAGE = "/ExponentialMovingAverage"
_STATE = re.compile(r"(^|_)states?(_[hc\d])?(_\d+)?$")
_KERAS_EDGES = {"_inbound_nodes", "_all_variables", "keras_api", "layer_with_weights-0", "_kernel"}


def describe_bundle(bundle: Bundle) -> dict[str, TensorInfo]:
    """Describe each tensor, by its key."""
    if _GRAPH_KEY in bundle.shapes:
        graph = _ObjectGraph(bundle)
        described, weight_of = graph.describe(), graph.weight_of
        names, paths = graph.full_names, graph.paths
    else:
        described = {
            key: _guess(bundle, key, key.removesuffix(_TF1_AVERAGE)) for key in bundle.shapes
        }
        described = {key: replace(info, name=key) for key, info in described.items()}
        weight_of = dict(_tf1_averages(bundle))
        names, paths = {key: key for key in bundle.shapes}, {}
    for key in _states(names, paths):
        if described[key].role != "optimizer" and len(bundle.shapes[key]) > 1:
            described[key] = _as_state(described[key], names[key])
    described = with_unique_names(described)
    for key, weight in weight_of.items():
        if bundle.shapes[key] == bundle.shapes[weight]:
            described[key] = replace(described[key], follows=described[weight].name)
    return described


def _guess(bundle: Bundle, key: str, name: str) -> TensorInfo:
    return guess_tensor(name, bundle.shapes[key], bundle.dtypes[key].name)


def _states(names: Mapping[str, str], paths: Mapping[str, list[str]]) -> Iterator[str]:
    """Yield the keys of the variables in which a stateful layer remembers its last batch.

    Such a variable is called a state, by its name or by the attribute that holds it. Keras 2 gives
    it no name, so that it is `gru/Variable`, in the scope of the layer's recurrent kernel.
    """
    recurrent = [name for name in names.values() if name.endswith("/recurrent_kernel")]
    for key, name in names.items():
        scope, _, leaf = name.rpartition("/")
        attribute = next((step for step in reversed(paths.get(key, [])) if not step.isdigit()), "")
        is_unnamed = re.fullmatch(r"Variable(_\d+)?", leaf)
        if (
            _STATE.search(leaf)
            or _STATE.search(attribute)
            or (is_unnamed and any(other.startswith(f"{scope}/") for other in recurrent))
        ):
            yield key


def _as_state(info: TensorInfo, variable_name: str) -> TensorInfo:
    """Describe a tensor as a buffer. If it was named as a kernel, it takes its variable's name."""
    scope, slash, leaf = info.name.rpartition("/")
    leaf = variable_name.rpartition("/")[-1] if leaf.startswith("kernel") else leaf
    return TensorInfo(scope + slash + leaf, info.shape, info.dtype, "buffer")


def _tf1_averages(bundle: Bundle) -> Iterator[tuple[str, str]]:
    """Yield the key of each `ExponentialMovingAverage` variable, with that of its weight."""
    for key in bundle.shapes:
        if key.endswith(_TF1_AVERAGE):
            # An average made inside a variable scope has that scope before its weight's name.
            parts = key.removesuffix(_TF1_AVERAGE).split("/")
            names = ("/".join(parts[start:]) for start in range(len(parts)))
            if weight := next((name for name in names if name in bundle.shapes), None):
                yield key, weight


class _ObjectGraph:
    """The graph of Python objects that a TensorFlow 2 checkpoint stores beside its tensors.

    A tensor's key is only the shortest path to its variable, which for a Keras 3 weight leads
    through the optimizer. So the variable's name and the edges that lead to it decide what it is.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        problem = f"{bundle.prefix} has a damaged object graph"
        with refusing(problem, DecodeError, TypeError, ValueError):
            nodes = TrackableObjectGraph.FromString(bundle.read(_GRAPH_KEY).item()).nodes
        self._edges: dict[int, dict[str, int]] = defaultdict(dict)
        self._keys: dict[int, str] = {}
        self.full_names: dict[str, str] = {}
        self._slots = [slot for node in nodes for slot in node.slot_variables]
        for number, node in enumerate(nodes):
            self._edges[number] = {child.local_name: child.node_id for child in node.children}
            for value in (a for a in node.attributes if a.name == "VARIABLE_VALUE"):
                key = value.checkpoint_key
                if key not in bundle.shapes:
                    raise PrunerError(f"{bundle.prefix} lists {key!r} but lacks it")
                self._keys[number], self.full_names[key] = key, value.full_name
        self.paths = self._find_weights()
        self.weight_of = self._copies()
        self.weight_of |= {key: self.weight_of.get(w, w) for key, w in self._averages()}

    def describe(self) -> dict[str, TensorInfo]:
        bundle = self._bundle
        names = {key: self._name(key) for key in self.paths if key not in self.weight_of}
        if any(_KERAS_EDGES & edges.keys() for edges in self._edges.values()):
            described = _describe_keras(bundle, names)
        else:
            described = {key: _guess(bundle, key, name) for key, name in names.items()}
        for key, shape in bundle.shapes.items():
            if key not in described:
                is_slot = key in self.full_names and key not in self.paths
                name, dtype = key.removesuffix(_VALUE_SUFFIX), bundle.dtypes[key].name
                described[key] = TensorInfo(name, shape, dtype, "optimizer" if is_slot else "other")
        return described

    def _find_weights(self) -> dict[str, list[str]]:
        """Return the path of edges to each variable, by its key, leaving out optimizer state."""
        optimizers = [e for e in self._edges.values() if {"_iterations", "_variables"} <= e.keys()]
        state = {slot.slot_variable_node_id for slot in self._slots}
        for edges in optimizers:
            state.update(edges.values(), self._children(edges, "_variables").values())
        paths: dict[int, list[str]] = {0: []}
        queue = deque([0])
        while queue:
            parent = queue.popleft()
            for name, child in self._edges[parent].items():
                if child not in paths and child not in state:
                    paths[child] = [*paths[parent], name]
                    queue.append(child)
        for edges in optimizers:  # An optimizer saved without its model still holds the weights.
            for index, child in self._children(edges, "_trainable_variables").items():
                paths.setdefault(child, ["variables", index])
        return {key: paths[number] for number, key in self._keys.items() if number in paths}

    def _name(self, key: str) -> str:
        full_name, path = self.full_names[key], self.paths[key]
        if "/" in full_name or not path:
            return full_name
        # A bare name, such as the default `Variable`, says less than the path does.
        steps = [step.lstrip("_") for step in path if step not in ("_functional", "_operations")]
        if path[-1].isdigit() and not re.fullmatch(r"(Variable)?(_\d+)?", full_name):
            steps.append(full_name)
        return "/".join(steps)

    def _copies(self) -> dict[str, str]:
        """Map the copies that Keras 3.3 to 3.12 export in `_all_variables` to their weights."""
        originals = defaultdict(list)
        for key, path in self.paths.items():
            if "_all_variables" not in path:
                originals[self._signature(key)].append(key)
        copies, read = {}, self._bundle.read
        for key in (key for key, path in self.paths.items() if "_all_variables" in path):
            alike = originals[self._signature(key)]
            if len(alike) > 1:
                values = read(key)
                alike = [original for original in alike if np.array_equal(read(original), values)]
            if alike:
                copies[key] = alike[0]
        return copies

    def _averages(self) -> Iterator[tuple[str, str]]:
        """Yield the key of each moving average, with that of its weight."""
        pairs = [
            (slot.slot_variable_node_id, slot.original_variable_node_id)
            for slot in self._slots
            if slot.slot_name == "average"
        ]
        named = defaultdict(list)
        for number, key in self._keys.items():
            named[self._signature(key)].append(number)
        for edges in list(self._edges.values()):
            weights = self._children(edges, "_trainable_variables")
            for index, average in self._children(edges, "_model_variables_moving_average").items():
                if index in weights:
                    pairs.append((average, weights[index]))
                elif average in self._keys:  # Keras 2 keeps no list, but names `average/PATH`.
                    name, shape = self._signature(self._keys[average])
                    if alike := named[name.rpartition("average/")[-1], shape]:
                        pairs.append((average, alike.pop(0)))
        for number, key in self._keys.items():
            name, shape = self._signature(key)
            if name.endswith(_TF1_AVERAGE) and (
                alike := named[name.removesuffix(_TF1_AVERAGE), shape]
            ):
                pairs.append((number, alike.pop(0)))
        for average, weight in pairs:
            if average != weight and average in self._keys and weight in self._keys:
                yield self._keys[average], self._keys[weight]

    def _children(self, edges: dict[str, int], name: str) -> dict[str, int]:
        return self._edges.get(edges[name], {}) if name in edges else {}

    def _signature(self, key: str) -> tuple[str, tuple[int, ...]]:
        return self.full_names[key], self._bundle.shapes[key]


def _describe_keras(bundle: Bundle, names: dict[str, str]) -> dict[str, TensorInfo]:
    """Describe Keras weights, without the model's name at the start of theirs."""
    paths = [name.split("/") for key, name in names.items() if len(bundle.shapes[key]) > 1]
    tops = {path[0] for path in paths}
    prefix = f"{tops.pop()}/" if len(tops) == 1 and max(map(len, paths)) > 2 else ""
    weights = [
        Weight(bundle.shapes[key], bundle.dtypes[key].name, name.removeprefix(prefix))
        for key, name in names.items()
    ]
    return dict(zip(names, describe_paths(weights, {}), strict=True))
