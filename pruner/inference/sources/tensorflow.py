"""What Keras models and SavedModels share as the source of an export."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.inference.sources.protocol import Arrays, is_patch_embedding

SIGNATURE = "serving_default"
_UNKNOWN_AXIS_SIZES = (32, 64)
_CONVOLUTIONS = ("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative")


class TensorFlowSource(ABC):
    """A `Source` that TensorFlow can trace."""

    inputs: Any
    """A named `tf.TensorSpec` for each input, batch first, nested as the model takes them."""
    output_names: list[str]
    """The main one comes first. They are known once the model has been called or traced."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the name and the values of each weight."""

    @abstractmethod
    def saved_model(self, scratch: Path, fixed_batch: bool) -> tuple[Path, str]:
        """Return a SavedModel and the signature to convert. `scratch` is an empty folder."""

    @abstractmethod
    def _call(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]: ...

    def _as_exported(self) -> AbstractContextManager[None]:
        """Return the context within which `_call` computes what the file should."""
        return nullcontext()

    @property
    def fixed_batch_size(self) -> int | None:
        return max(filter(None, (x.shape[0] for x in tf.nest.flatten(self.inputs))), default=None)

    def call(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Compute the named outputs from the flattened inputs. This is what exporters trace."""
        with self._as_exported():
            return self._call(*inputs)

    def run(self, examples: Sequence[Arrays]) -> list[Arrays]:
        with self._as_exported():
            calls = [self._call(*map(tf.constant, example.values())) for example in examples]
        return [{name: np.asarray(y) for name, y in outputs.items()} for outputs in calls]

    def named(self, inputs: Inputs) -> Arrays:
        arrays, specs = tf.nest.flatten(inputs), tf.nest.flatten(self.inputs)
        fit = len(arrays) == len(specs) and all(
            array.ndim
            and len(array) == len(arrays[0])
            and spec.shape[1:].is_compatible_with(array.shape[1:])
            and (spec.dtype == tf.string or array.dtype.kind not in "OSU")
            for spec, array in zip(specs, arrays, strict=True)
        )
        if not fit:
            wanted = ", ".join(f"{spec.dtype.name} {tuple(spec.shape)}" for spec in specs)
            found = ", ".join(f"{array.dtype.name} {array.shape}" for array in arrays)
            raise PrunerError(f"the model takes {wanted}, but a batch of the samples is {found}")
        pairs = zip(specs, arrays, strict=True)
        return {spec.name: array.astype(spec.dtype.as_numpy_dtype) for spec, array in pairs}

    def random_batches(self, rows: int) -> list[Arrays]:
        random = np.random.default_rng(0)

        def draw(spec: tf.TensorSpec, unknown_size: int) -> NDArray[Any]:
            values = random.random((rows, *(size or unknown_size for size in spec.shape[1:])))
            # Only 0 and 1 are sure to be valid as token ids and as masks.
            return values if spec.dtype.is_floating else values.round()

        specs = tf.nest.flatten(self.inputs)
        return [self.named([draw(spec, size) for spec in specs]) for size in _UNKNOWN_AXIS_SIZES]

    def graph_names(self) -> dict[str, str]:
        """Map each input's name to one that is valid in a graph, which allows less than Keras."""
        names = [spec.name for spec in tf.nest.flatten(self.inputs)]
        return {
            name: name if re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.A) else f"renamed_input_{at}"
            for at, name in enumerate(names)
        }

    def input_signature(self, fixed_batch: bool = False) -> list[tf.TensorSpec]:
        """Return the specs to trace `call` with. `fixed_batch` makes an unknown batch size 1."""
        names = self.graph_names()
        return [
            tf.TensorSpec(
                (spec.shape[0] or (1 if fixed_batch else None), *spec.shape[1:]),
                spec.dtype,
                names[spec.name],
            )
            for spec in tf.nest.flatten(self.inputs)
        ]

    def has_convolutions(self) -> bool:
        function = tf.function(self.call, autograph=False)
        traced = function.get_concrete_function(*self.input_signature())
        return _has_convolutions(traced.graph.as_graph_def(add_shapes=True))


def _has_convolutions(graph: Any) -> bool:
    """Search a `GraphDef` with its functions. A convolution's kernel is its second input."""
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        shapes = {node.name: node.attr["_output_shapes"].list.shape for node in nodes}
        for node in nodes:
            if node.op in _CONVOLUTIONS:
                kernel = shapes.get(node.input[1].partition(":")[0])
                size = [axis.size for axis in kernel[0].dim[:-2]] if kernel else []
                first = 2 if node.attr["data_format"].s.startswith(b"NC") else 1
                strides = node.attr["strides"].list.i[first : first + len(size)]
                if not (size and is_patch_embedding(size, strides)):
                    return True
    return False
