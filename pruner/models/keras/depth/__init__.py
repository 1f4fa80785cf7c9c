"""Depth pruning of Keras models: finds the residual layers that `drop_layers` can remove.

`finding` looks for them in the model's graph, with the help of `connections`. `custom_layers`
recognises one that is written as a custom layer, and `naming` gives each its name.
"""

from pruner.models.keras.depth.naming import FoundLayer, find_residual_layers

__all__ = ["FoundLayer", "find_residual_layers"]
