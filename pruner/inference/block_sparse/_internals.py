"""The private Keras names that replacing a sublayer needs. A test fails if one of them moves."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.models.functional import Functional
from keras.src.utils.tracking import TrackedDict, TrackedList, TrackedSet

PLAIN_MODELS = (Functional, keras.Sequential)
"""The classes whose config lists their layers, so that it stays true when one is replaced."""

_GRAPH = (
    "_inputs",
    "_inputs_struct",
    "_nodes",
    "_nodes_by_depth",
    "_operations",
    "_operations_by_depth",
    "_outputs",
    "_outputs_struct",
)
_CALLS = ("_inbound_nodes", "_outbound_nodes")
_TRACKING = (
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_deferred_dependencies",
    "_self_unconditional_dependency_names",
    "_self_update_uid",
    "_tracked",
    "_tracker",
)
_COMPILED = (
    "_compile_config",
    "_compile_loss",
    "_compile_metrics",
    "_compiled_trainable_state",
    "_loss_tracker",
    "optimizer",
    "predict_function",
    "test_function",
    "train_function",
)


def attributes_of(layer: keras.Layer) -> dict[str, Any]:
    """Return a layer's attributes, without those in which Keras keeps track of its sublayers."""
    left_out = {*_GRAPH, *_TRACKING, "_functional", "_layers"}
    return {name: value for name, value in vars(layer).items() if name not in left_out}


def fill_copy(new: keras.Layer, old: keras.Layer, substitute: Callable[[Any], Any]) -> None:
    """Give `new`, which comes straight from `__new__`, `substitute` of each attribute of `old`.

    A model's optimizer and traced functions belong to its old weights, and are left out.
    """
    is_model = isinstance(old, keras.Model)
    left_out = {"build", *_GRAPH, *_TRACKING, *_CALLS, *(_COMPILED if is_model else ())}
    compiled = {id(vars(old).get(name)) for name in _COMPILED if is_model}
    vars(new).update({name: [] for name in (*_CALLS, "_tracked")})
    # The tracker's lists come first, because their order is the order of the saved weights.
    tracker_lists = set()
    for kind, (_, items) in old._tracker.config.items():
        tracker_lists.add(id(items))
        for item in items:
            if id(item) not in compiled:
                new._tracker.add_to_store(kind, substitute(item))
    for name, value in vars(old).items():
        if name in left_out or id(value) in tracker_lists:
            continue
        if _is_tracked(value):
            vars(new).pop(name, None)
            setattr(new, name, substitute(value))
        else:
            vars(new)[name] = substitute(value)
    if isinstance(old, keras.Function):
        outputs = old._run_through_graph(old.inputs, operation_fn=substitute)
        graph = keras.Function(old._inputs_struct, outputs)
        vars(new).update({name: vars(graph)[name] for name in _GRAPH})
    if is_model:
        vars(new).update({name: None for name in _COMPILED if name in vars(old)}, compiled=False)
    if old.built:
        new._lock_state()


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return what `keras.Model.compile` was given, as live objects."""
    return dict(model._compile_config.config)


def overwrite(target: keras.Layer, source: keras.Layer) -> None:
    """Turn `target` into `source` in place, so that whatever refers to it now runs `source`."""
    calls = {name: vars(target)[name] for name in _CALLS}
    vars(target).clear()
    vars(target).update(vars(source) | calls)
    object.__setattr__(target, "__class__", type(source))


def _is_tracked(value: Any) -> bool:
    trackable = tf.__internal__.tracking.Trackable
    return isinstance(value, TrackedDict | TrackedList | TrackedSet | trackable)
