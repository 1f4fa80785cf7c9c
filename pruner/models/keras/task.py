"""Works out what each output of a Keras model holds, from its last layers and from its loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

from pruner._internals import keras_producer
from pruner.data.runnable import BINARY_TASKS, Task
from pruner.models.keras.losses import Loss, loss_of_output

_TASK_OF_FUNCTION: dict[str, Task] = {
    "softmax": "probabilities",
    "sparsemax": "probabilities",
    "logsoftmax": "logits",
    "sigmoid": "binary probabilities",
    "hardsigmoid": "binary probabilities",
    "sparsesigmoid": "binary probabilities",
    "unitnormalization": "embedding",
    "normalize": "embedding",
}
_KEEPS_VALUES = ("Dropout", "Identity", "Activation", "Cast", "ActivityRegularization")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "ExpandDims", "Concatenate")
_REGRESSION_LOSSES = ("meansquared", "meanabsolute", "huber", "logcosh", "poisson")


class Output(NamedTuple):
    task: Task
    loss: Loss


def describe_outputs(model: keras.Layer, losses: Any) -> dict[str, Output]:
    """Return what each output holds, by name, in the order in which the model declares them.

    `losses` are those that the model was compiled with, or None.
    """
    declared = _declared_outputs(model)
    if declared is None:  # A subclassed model shows only its loss, and a bare layer only itself.
        task = None if isinstance(model, keras.Model) else _task_of_operation(model)
        loss = loss_of_output(losses, model.name, 0)
        return {model.name: Output(_combined(task, loss), loss)}
    keys = list(declared) if isinstance(declared, Mapping) else []
    tensors = keras.tree.flatten([declared[key] for key in keys] or declared)
    names = keys if len(keys) == len(tensors) else [keras_producer(y)[0].name for y in tensors]
    outputs = {}
    for index, (name, tensor) in enumerate(zip(map(str, names), tensors, strict=True)):
        position = sorted(keys).index(keys[index]) if names is keys else index
        loss = loss_of_output(losses, name, position)
        output = Output(_combined(_task_of_tensor(tensor), loss), loss)
        outputs[f"{name} {index + 1}" if name in outputs else name] = output
    return outputs


def _declared_outputs(model: keras.Operation) -> Any:
    if isinstance(model, keras.Sequential):
        return getattr(model, "outputs", None)
    return model.output if isinstance(model, keras.Function) else None


def _task_of_tensor(tensor: keras.KerasTensor) -> Task | None:
    """Follow a tensor back, through layers that leave its values as they are, to an activation."""
    operation, inputs, output_index = keras_producer(tensor)
    if (inner := _declared_outputs(operation)) is not None:
        return _task_of_tensor(keras.tree.flatten(inner)[output_index])
    if task := _task_of_operation(operation, len(tensor.shape)):
        return task
    kind = type(operation).__name__
    is_linear = getattr(operation, "activation", None) in (None, keras.activations.linear)
    if kind not in (*_KEEPS_VALUES, *_RESHAPES) or not is_linear:
        return None
    tasks = set(map(_task_of_tensor, inputs))
    task = tasks.pop() if len(tasks) == 1 else None
    keeps_last_axis = all(x.shape[-1:] == tensor.shape[-1:] for x in inputs)
    return task if keeps_last_axis or task in BINARY_TASKS else None


def _task_of_operation(operation: keras.Operation, rank: int = 0) -> Task | None:
    if isinstance(operation, keras.layers.TimeDistributed):
        return _task_of_operation(operation.layer)
    if isinstance(operation, keras.Sequential):
        return _task_of_operation(operation.layers[-1])
    activation = getattr(operation, "activation", None)
    name = getattr(activation, "__name__", type(operation).__name__)
    task = _TASK_OF_FUNCTION.get(name.lower().replace("_", ""))
    # An activation function works along the last axis, but a layer or an op can choose another.
    axes = [-1] if activation else keras.tree.flatten(getattr(operation, "axis", -1))
    return task if task is None or axes in ([-1], [rank - 1]) else "other"


def _combined(from_layers: Task | None, loss: Loss) -> Task:
    """The layers say whether an output is a probability, and the loss what it is one of."""
    name, config = loss
    if name.endswith("hinge") and from_layers is None:
        return "logits" if "categorical" in name else "binary logits"
    if name.startswith(_REGRESSION_LOSSES) and from_layers in (None, "binary probabilities"):
        return "scores"
    if "crossentropy" not in name or from_layers not in (None, "binary probabilities"):
        return from_layers or "other"
    gives_logits = from_layers is None and config.get("from_logits")
    if "binary" in name:
        return "binary logits" if gives_logits else "binary probabilities"
    if config.get("axis", -1) != -1:
        return "other"
    return "logits" if gives_logits else "probabilities"
