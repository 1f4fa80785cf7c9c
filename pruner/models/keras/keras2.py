"""Rewrites the config of a model that Keras 2 saved as `.h5`, so that Keras 3 can load it.

Keras 3 refuses some settings even where they have no effect. Only those are removed, so the model
computes what it did. A setting that does have an effect stays, and Keras 3 then names it.
"""

import re
from typing import Any

_MODELS = ("Functional", "Model", "Sequential")
_ANY = object()

# For each pattern of class names, the settings to remove, with the value at which they do nothing.
_UNUSED_SETTINGS: dict[str, dict[str, object]] = {
    r"GRU|LSTM|RNN|SimpleRNN|ConvLSTM\dD": {"time_major": False},
    r"(Depthwise|Separable)Conv\dD|Conv\dDTranspose": {"groups": 1},
    r"(Depthwise|Separable)Conv\dD": dict.fromkeys(
        ("kernel_initializer", "kernel_regularizer", "kernel_constraint"), _ANY
    ),
    r"SpatialDropout\dD": {"noise_shape": None, "trainable": _ANY},
    r"Embedding": {"input_length": _ANY},
}


def upgraded(layer: dict[str, Any], is_first: bool = False) -> dict[str, Any]:
    """Return a serialised layer or model as Keras 3 reads it.

    `is_first` says that it begins a Sequential model, and so may state the input's shape.
    """
    kind, config = layer["class_name"], layer["config"]
    if isinstance(config, list):  # Before Keras 2.2.3, a Sequential's config was its layers.
        config = {"layers": config}
    config = {key: value for key, value in config.items() if not _is_unused(kind, key, value)}
    if kind != "InputLayer" and not is_first:
        config.pop("batch_input_shape", None)
    if kind == "LeakyReLU" and "alpha" in config:
        config["negative_slope"] = config.pop("alpha")
    if kind == "BatchNormalization" and isinstance(config.get("axis"), list):
        [config["axis"]] = config["axis"]
    for key in config.keys() & {"layer", "backward_layer", "cell"}:
        config[key] = config[key] and _with_module(upgraded(config[key]))
    if kind in _MODELS:
        config["layers"] = [
            upgraded(each, is_first=index == 0) for index, each in enumerate(config["layers"])
        ]
        if kind != "Sequential":
            _renumber_calls(config)
            for key in "input_layers", "output_layers":  # Keras 2 lists even a single one.
                if isinstance(config[key], list) and len(config[key]) == 1:
                    [config[key]] = config[key]
    # With a `module`, Keras 3 would read the layer as one of its own, and convert nothing.
    return {key: value for key, value in layer.items() if key != "module"} | {"config": config}


def _with_module(layer: dict[str, Any]) -> dict[str, Any]:
    """Keras 3 finds the class of a wrapped layer or a cell only through its `module`."""
    return layer | {"module": "keras" if layer["class_name"] in _MODELS else "keras.layers"}


def _is_unused(kind: str, key: str, value: object) -> bool:
    return any(
        re.fullmatch(pattern, kind) and key in settings and settings[key] in (_ANY, value)
        for pattern, settings in _UNUSED_SETTINGS.items()
    )


def _renumber_calls(model: dict[str, Any]) -> None:
    """Count the calls of a nested model from 0. Keras 2 counted its construction as the first.

    A reference to a result is `[layer name, call, output, ...]`. Keras 3 itself corrects those of
    the model's outputs that lead to a functional model.
    """
    inputs = _references([layer.get("inbound_nodes") for layer in model["layers"]])
    outputs = _references(model["output_layers"])
    for layer in (layer for layer in model["layers"] if layer["class_name"] in _MODELS):
        to_inputs, to_outputs = (
            [reference for reference in each if reference[0] == layer["name"]]
            for each in (inputs, outputs)
        )
        if all(reference[1] > 0 for reference in to_inputs + to_outputs):
            for reference in to_inputs + to_outputs * (layer["class_name"] == "Sequential"):
                reference[1] -= 1


def _references(value: object) -> list[list[Any]]:
    if isinstance(value, list) and [type(part) for part in value[:3]] == [str, int, int]:
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [reference for part in parts for reference in _references(part)]
