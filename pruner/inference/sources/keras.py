"""A Keras model as the source of an export: in float32, without cuDNN, and left as it was."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray

from pruner.data import Samples
from pruner.errors import PrunerError
from pruner.inference.block_sparse.base import BlockSparseLayer
from pruner.inference.sources.tensorflow import SIGNATURE, TensorFlowSource
from pruner.models.graph.graph import common_specs
from pruner.models.keras._internals import layers_within
from pruner.models.keras.functional import declared_inputs
from pruner.models.keras.model import KerasModel


class KerasSource(TensorFlowSource):
    """The inputs of a subclassed model, which declares none, are those of `samples`."""

    def __init__(self, model: KerasModel, samples: Samples | None) -> None:
        check_exportable(model, has_samples=samples is not None)
        self._model, self._layers = model, layers_within(model.model)
        declared = declared_inputs(model.model)
        inputs = common_specs(samples.inputs) if declared is None and samples else declared
        self.inputs = _input_specs(inputs, batch_size=None)
        size = model.input_spec.batch_size
        if size and not self._takes_batch_of(size + 1):
            self.inputs = _input_specs(inputs, size)

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return ((name, self._model.read(name).numpy()) for name in self._model.weights)

    def saved_model(self, scratch: Path, fixed_batch: bool) -> tuple[Path, str]:
        # LiteRT has loops only over tensors of known size. A state size marks a recurrent cell.
        loops = any(
            hasattr(x, "state_size") or isinstance(x, BlockSparseLayer) for x in self._layers
        )
        archive = keras.export.ExportArchive()
        archive.track(self._model.model)
        archive.add_endpoint(SIGNATURE, self.call, self.input_signature(fixed_batch or loops))
        archive.write_out(str(scratch), verbose=False)
        return scratch, SIGNATURE

    @contextmanager
    def _as_exported(self) -> Iterator[None]:
        # In this scope a variable can be given other values, and no assignment reaches it.
        with keras.StatelessScope() as scope, _portable(self._layers):
            for name, weight in self._model.weights.items():
                if _is_half(weight.variable.dtype):
                    scope.add_update((weight.variable, tf.cast(self._model.read(name), "float32")))
                elif name in self._model.overrides:
                    scope.add_update((weight.variable, self._model.read(name)))
            yield

    def _call(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        nested = tf.nest.pack_sequence_as(self.inputs, inputs)
        outputs = named_outputs(self._model.model(nested, training=False))
        self.output_names = list(outputs)
        return outputs

    def _takes_batch_of(self, size: int) -> bool:
        """A model that declares a batch size may depend on it, as in a reshape, or may not."""
        specs = [tf.TensorSpec((size, *x.shape[1:]), x.dtype) for x in self.input_signature()]
        try:
            traced = tf.function(self.call, autograph=False).get_concrete_function(*specs)
        except (ValueError, tf.errors.OpError):
            return False
        return all(y.shape[:1].is_compatible_with([size]) for y in traced.outputs)


def named_outputs(outputs: Any) -> dict[str, Any]:
    """Flatten a model's outputs in their declared order, under a dict's keys or as output_N."""
    if not isinstance(outputs, Mapping):
        return {f"output_{index}": y for index, y in enumerate(tf.nest.flatten(outputs))}
    return {
        "_".join(map(str, (key, *path))): y
        for key, part in outputs.items()
        for path, y in keras.tree.flatten_with_path(part)
    }


def check_exportable(model: KerasModel, *, has_samples: bool) -> None:
    for layer in layers_within(model.model):
        _check_layer(layer)
    if not has_samples and declared_inputs(model.model) is None:
        raise PrunerError(
            "a subclassed model does not declare its inputs; pass samples= (--samples)"
        )


def _check_layer(layer: keras.Layer) -> None:
    if getattr(layer, "stateful", False):
        raise PrunerError(
            f"layer {layer.name!r} is stateful, which cannot be exported; build the model with "
            "stateful=False, and with the state as an input (initial_state=) and an output "
            "(return_state=True), then copy the weights"
        )
    is_embedding = isinstance(layer, keras.layers.Embedding)
    # Other modes, and embeddings, turn their weights back into floats, which can be exported.
    if layer.quantization_mode in ("int8", "float8") and not is_embedding:
        raise PrunerError(
            f"layer {layer.name!r} is already quantized to {layer.quantization_mode}, in a form "
            "that cannot be exported; export the model as it was before, with --int8 (int8=True)"
        )


def _input_specs(inputs: Any, batch_size: int | None) -> Any:
    """Return a named spec for each of the nested `inputs`. Any float type becomes float32."""
    specs = [
        tf.TensorSpec(
            (batch_size, *x.shape[1:]),
            "float32" if tf.as_dtype(x.dtype).is_floating else x.dtype,
            x.name or f"input_{position}",
        )
        for position, x in enumerate(tf.nest.flatten(inputs))
    ]
    return tf.nest.pack_sequence_as(inputs, specs)


@contextmanager
def _portable(layers: list[keras.Layer]) -> Iterator[None]:
    """Have the layers use only what the runtimes have: float32, and no cuDNN op."""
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
