"""What an export needs of a model, whether that is a Keras model or a SavedModel."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import Inputs
from pruner.inference.arrays import Arrays

SIGNATURE = "serving_default"


class Source(Protocol):
    inputs: Any
    """A named `tf.TensorSpec` for each input, batch first, nested as the model takes them."""
    batches: list[Inputs]
    """The user's samples, if any."""

    def run(self, examples: Sequence[Arrays]) -> list[Mapping[str, tf.Tensor]]:
        """The outputs of one call after another, under their names in the file."""

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]: ...

    def saved_model(self, scratch: Path, fixed_batch: bool) -> tuple[Path, str]:
        """The folder and the signature to convert. `scratch` is an empty folder."""


def graph_name(spec: tf.TensorSpec, position: int) -> str:
    """Keras allows more in the name of an input than a TensorFlow graph does."""
    valid = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", spec.name)
    return str(spec.name) if valid else f"renamed_input_{position}"


def traced_inputs(source: Source, fixed_batch: bool) -> list[tf.TensorSpec]:
    return [
        tf.TensorSpec(
            (spec.shape[0] or (1 if fixed_batch else None), *spec.shape[1:]),
            spec.dtype,
            graph_name(spec, position),
        )
        for position, spec in enumerate(tf.nest.flatten(source.inputs))
    ]
