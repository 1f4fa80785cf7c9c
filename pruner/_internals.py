"""Every use of a private TensorFlow or Keras name. A test fails if one of them moves."""

from typing import Any

KERAS_OPS_MODULE = "keras.src.ops"
"""Where a saved config places those nodes of a model that are ops and not layers."""


def weight_average(optimizer: Any, variable: Any) -> Any | None:
    """The moving average of `variable` that a built optimizer with `use_ema` holds, if any."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "optimizers"):  # a MultiOptimizer
        averages = (weight_average(part, variable) for part in optimizer.optimizers)
        return next((average for average in averages if average is not None), None)
    if not (getattr(optimizer, "use_ema", False) and optimizer.built):
        return None
    index = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return None if index is None else optimizer._model_variables_moving_average[index]


def own_weights(layer: Any) -> list[Any]:
    """The variables that a layer holds itself, in the order in which it saves them."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def keras_producer(tensor: Any) -> tuple[Any, list[Any], int]:
    """The layer or op that made a symbolic tensor, that call's inputs, and which output it is."""
    operation, node_index, output_index = tensor._keras_history
    return operation, operation._inbound_nodes[node_index].input_tensors, output_index


def checkpoint_state(**fields: object) -> Any:
    """The message that TensorFlow's `checkpoint` file holds as text."""
    from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

    return CheckpointState(**fields)


def saved_model_fingerprint(folder: str) -> bytes:
    """The content of `fingerprint.pb` for the SavedModel in `folder`."""
    from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting

    try:
        return bytes(fingerprinting.CreateFingerprintDef(folder))
    except fingerprinting.FingerprintException as error:
        raise ValueError(str(error)) from error


def batches_trained(optimizer: Any) -> int:
    """Unlike `iterations`, this counts each batch of an accumulated gradient."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return 0 if optimizer is None else int(optimizer._iterations.numpy())


def keep_in_epoch_logs(model: Any, key: str) -> None:
    """Pass `key` from the last batch's logs to the epoch's, before any callback sees those."""

    def epoch_logs(logs: dict[str, Any]) -> Any:
        if key not in logs:
            return type(model)._get_metrics_result_or_logs(model, logs)
        others = {name: value for name, value in logs.items() if name != key}
        return {**epoch_logs(others), key: logs[key]}

    vars(model)["_get_metrics_result_or_logs"] = epoch_logs


def reset_epoch_logs(model: Any) -> None:
    vars(model).pop("_get_metrics_result_or_logs", None)


def keras_mask(tensor: Any) -> Any | None:
    """The mask that a Keras layer has attached to its output."""
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def set_keras_mask(tensor: Any, mask: Any | None) -> None:
    """Attach a mask to a tensor, as a Keras layer does to its output."""
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(tensor, mask)
