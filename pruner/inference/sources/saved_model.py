"""A SavedModel's serving signature as the source of an export."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.inference.sources.tensorflow import SIGNATURE, TensorFlowSource
from pruner.models.saved_model.model import SavedModel


class SavedModelSource(TensorFlowSource):
    def __init__(self, model: SavedModel) -> None:
        self._model, self.output_names = model, model.output_names
        self._loaded, self._signature = model.loaded_signature()
        self.inputs = {
            name: _batched(name, spec)
            for name, spec in self._signature.structured_input_signature[1].items()
        }

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        floats = (v for v in self._signature.variables if v.dtype.is_floating)
        return ((v.name.removesuffix(":0"), v.numpy()) for v in floats)

    def saved_model(self, scratch: Path, fixed_batch: bool) -> tuple[Path, str]:
        if not (fixed_batch or self._model.overrides):
            key = next(k for k, f in self._loaded.signatures.items() if f is self._signature)
            return self._model.folder.resolve(), key
        serve = tf.function(self.call, input_signature=self.input_signature(fixed_batch))
        tf.saved_model.save(self._loaded, str(scratch), signatures=serve.get_concrete_function())
        return scratch, SIGNATURE

    def _call(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = self._signature(**tf.nest.pack_sequence_as(self.inputs, inputs))
        return {name: outputs[name] for name in self.output_names}


def _batched(name: str, spec: tf.TensorSpec) -> tf.TensorSpec:
    if not spec.shape.rank:
        raise PrunerError(
            f"input {name!r} of the SavedModel has the shape {spec.shape}, but export needs a "
            "known rank with the batch first; save it with such an input_signature"
        )
    return tf.TensorSpec(spec.shape, spec.dtype, name)
