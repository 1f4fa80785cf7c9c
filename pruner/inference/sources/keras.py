"""A Keras model as the source of an export: in float32, without cuDNN, and left as it was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.inference.arrays import Arrays
from pruner.inference.block_sparse.layer import BlockSparseDense
from pruner.inference.examples import read_batches
from pruner.inference.sources.protocol import SIGNATURE, traced_inputs
from pruner.models.keras.model import KerasModel
from pruner.models.keras.weights import model_weights


class KerasSource:
    def __init__(self, model: keras.Model, samples: Any) -> None:
        if not (isinstance(model, keras.Model) and model.built):
            raise PrunerError(f"expected a built Keras 3 model or a path, got {model!r}")
        self._model, self._layers = model, _layers_of(model)
        for layer in self._layers:
            _check_exportable(layer)
        self.batches = read_batches(samples, KerasModel(model))
        self.inputs = _input_specs(model, self.batches)

    def run(self, examples: Sequence[Arrays]) -> list[Mapping[str, tf.Tensor]]:
        with self._as_exported():
            return [self._call(*map(tf.constant, example.values())) for example in examples]

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return ((w.info.name, w.variable.numpy()) for w in model_weights(self._model))

    def saved_model(self, scratch: Path, fixed_batch: bool) -> tuple[Path, str]:
        def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            with self._as_exported():
                return self._call(*inputs)

        # LiteRT has loops only over tensors of known size. A state size marks a recurrent cell.
        loops = any(
            hasattr(x, "state_size") or isinstance(x, BlockSparseDense) for x in self._layers
        )
        archive = keras.export.ExportArchive()
        archive.track(self._model)
        archive.add_endpoint(SIGNATURE, serve, traced_inputs(self, fixed_batch or loops))
        archive.write_out(str(scratch), verbose=False)
        return scratch, SIGNATURE

    @contextmanager
    def _as_exported(self) -> Iterator[None]:
        # In this scope, what a layer assigns to its variables does not reach them.
        with keras.StatelessScope() as scope, _portable(self._layers):
            for variable in self._model.weights:
                if _is_half(variable.dtype):
                    scope.add_update((variable, tf.cast(variable.value, "float32")))
            yield

    def _call(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = self._model(tf.nest.pack_sequence_as(self.inputs, inputs), training=False)
        if isinstance(outputs, Mapping):
            leaves = keras.tree.flatten_with_path(outputs)
            return {"_".join(map(str, path)): y for path, y in leaves}
        return {f"output_{index}": y for index, y in enumerate(tf.nest.flatten(outputs))}


def _layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and all the layers in it. Keras keeps a list of each layer's sublayers."""
    lists = (value for value in vars(model).values() if isinstance(value, list))
    parts = {id(x): x for items in lists for x in items if isinstance(x, keras.Layer)}
    return [model, *(layer for part in parts.values() for layer in _layers_of(part))]


def _check_exportable(layer: keras.Layer) -> None:
    if getattr(layer, "stateful", False):
        raise PrunerError(
            f"layer {layer.name!r} is stateful, which cannot be exported; build the model with "
            "stateful=False, and with the state as an input (initial_state=) and an output "
            "(return_state=True), then copy the weights"
        )
    is_embedding = isinstance(layer, keras.layers.Embedding)
    # Other modes, and embeddings, turn their weights back into floats, which LiteRT can follow.
    if layer.quantization_mode in ("int8", "float8") and not is_embedding:
        raise PrunerError(
            f"layer {layer.name!r} is already quantized to {layer.quantization_mode}, in a form "
            "that LiteRT lacks; export the model as it was before, with --int8 (int8=True)"
        )


def _input_specs(model: keras.Model, batches: list[Inputs]) -> Any:
    if isinstance(model, keras.Sequential):
        inputs = model.inputs[0]
    elif isinstance(model, keras.Function):
        inputs = model.input
    elif not batches:
        raise PrunerError(
            "a subclassed model does not declare its inputs; pass samples= (--samples)"
        )
    else:
        inputs = batches[0]
    specs = [
        tf.TensorSpec(
            (None, *x.shape[1:]),
            "float32" if tf.as_dtype(x.dtype).is_floating else x.dtype,
            getattr(x, "name", f"input_{position}"),
        )
        for position, x in enumerate(tf.nest.flatten(inputs))
    ]
    return tf.nest.pack_sequence_as(inputs, specs)


@contextmanager
def _portable(layers: list[keras.Layer]) -> Iterator[None]:
    """Have the layers use only what LiteRT has: float32, and no cuDNN op."""
    with ExitStack() as restore:
        for layer in layers:
            if _is_half(layer.compute_dtype) and layer.quantization_mode is None:
                policy = layer.dtype_policy
                if isinstance(policy, keras.dtype_policies.DTypePolicyMap) and layer.path:
                    policy = policy[layer.path]
                restore.callback(setattr, layer, "dtype_policy", policy)
                layer.dtype_policy = "float32"
            if getattr(layer, "use_cudnn", False):
                restore.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
                layer.use_cudnn = False
        yield


def _is_half(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16")
