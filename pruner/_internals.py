"""Every use of a private TensorFlow or Keras name. A test fails if one of them moves."""

from typing import Any


def weight_average(optimizer: Any, variable: Any) -> Any | None:
    """The moving average of `variable` that a built optimizer with `use_ema` holds, if any."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not (getattr(optimizer, "use_ema", False) and optimizer.built):
        return None
    index = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return None if index is None else optimizer._model_variables_moving_average[index]
