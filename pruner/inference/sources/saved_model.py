"""A SavedModel as the source of an export."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.inference.arrays import Arrays
from pruner.inference.examples import read_batches
from pruner.inference.sources.protocol import SIGNATURE, traced_inputs
from pruner.models.saved_model.model import SavedModel, load_checked


class SavedModelSource:
    def __init__(self, folder: Path, samples: Any) -> None:
        self._folder = folder.resolve()
        self._loaded = load_checked(folder)
        keys = list(self._loaded.signatures)
        self._key = keys[0] if len(keys) == 1 else SIGNATURE
        if self._key not in keys:
            raise PrunerError(f"{folder} has no signature `{SIGNATURE}` to export, only {keys}")
        self._signature = self._loaded.signatures[self._key]
        self.inputs = {
            name: _batched(name, spec)
            for name, spec in self._signature.structured_input_signature[1].items()
        }
        self.batches = read_batches(samples, SavedModel(folder))

    def run(self, examples: Sequence[Arrays]) -> list[Mapping[str, tf.Tensor]]:
        return [self._call(*map(tf.constant, example.values())) for example in examples]

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        floats = (v for v in self._signature.variables if v.dtype.is_floating)
        return ((v.name.removesuffix(":0"), v.numpy()) for v in floats)

    def saved_model(self, scratch: Path, fixed_batch: bool) -> tuple[Path, str]:
        if not fixed_batch:
            return self._folder, self._key
        fixed = tf.function(self._call, input_signature=traced_inputs(self, fixed_batch=True))
        tf.saved_model.save(self._loaded, str(scratch), signatures=fixed.get_concrete_function())
        return scratch, SIGNATURE

    def _call(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(self._signature(**tf.nest.pack_sequence_as(self.inputs, inputs)))


def _batched(name: str, spec: tf.TensorSpec) -> tf.TensorSpec:
    if not spec.shape.rank:
        raise PrunerError(
            f"input {name!r} of the SavedModel has the shape {spec.shape}, but export needs a "
            "known rank with the batch first; save it with such an input_signature"
        )
    return tf.TensorSpec(spec.shape, spec.dtype, name)
