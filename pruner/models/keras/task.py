"""Works out what a Keras model's first output holds, from its last layer or its loss."""

import keras

from pruner.data.runnable import Task

_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid)


def task_of(model: keras.Layer) -> Task:
    last = model
    while isinstance(last, keras.Sequential | keras.Function):
        last = _first_output_layer(last)
    if isinstance(last, keras.layers.Softmax) or getattr(last, "activation", None) in _SQUASHING:
        return "probabilities"
    if isinstance(last, keras.layers.UnitNormalization):
        return "embedding"
    loss = getattr(model, "loss", None)
    if "crossentropy" in str(getattr(loss, "name", loss)):
        from_logits = isinstance(loss, keras.Loss) and loss.get_config().get("from_logits")
        return "logits" if from_logits else "probabilities"
    return "other"


def _first_output_layer(model: keras.Model) -> keras.Operation:
    if isinstance(model, keras.Sequential):
        return model.layers[-1]
    # Keras lists the outputs of a dict in the order of its sorted keys.
    keys = list(model.output) if isinstance(model.output, dict) else [""]
    at = sorted(keys).index(keys[0])
    return next(op for op in model.operations if op.name == model.output_names[at])
