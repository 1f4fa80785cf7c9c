"""Works out what an output of a SavedModel holds, from the last ops that compute it."""

import tensorflow as tf

from pruner.data.runnable import BINARY_TASKS, Task

_TASK_OF_OP: dict[str, Task] = {
    "Softmax": "probabilities",
    "LogSoftmax": "logits",
    "Sigmoid": "binary probabilities",
}
_KEEPS_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "ConcatV2")


def task_of(output: tf.Tensor) -> Task:
    op = output.op
    if op.type not in _KEEPS_VALUES:
        return _TASK_OF_OP.get(op.type, "other")
    sources = op.inputs[:-1] if op.type == "ConcatV2" else op.inputs[:1]
    tasks = set(map(task_of, sources))
    task = tasks.pop() if len(tasks) == 1 else "other"
    keeps_last_axis = all(x.shape[-1:].is_compatible_with(output.shape[-1:]) for x in sources)
    return task if keeps_last_axis or task in BINARY_TASKS else "other"
