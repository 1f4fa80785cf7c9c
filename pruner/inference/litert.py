"""Converts a Keras model to LiteRT, encodes its zeros, and checks the result's outputs."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.inference import interpreter
from pruner.inference.export_report import ExportReport
from pruner.inference.interpreter import Arrays
from pruner.inference.layer import BlockSparseDense
from pruner.inference.sparse_encoding import encode_sparse
from pruner.models.keras.errors import cause_of
from pruner.models.keras.weights import model_weights

_EXAMPLES = 8
_UNKNOWN_AXIS = 32
_FLOAT_TOLERANCE = 1e-3


def convert_checked(model: keras.Model, int8: bool, samples: Any) -> tuple[bytes, ExportReport]:
    specs = _input_specs(model, samples)
    batch = _example_batch(specs, samples)
    expected = _keras_outputs(model, tf.nest.pack_sequence_as(specs, list(batch.values())))
    rows = len(next(iter(batch.values())))
    examples = [{name: x[row : row + 1] for name, x in batch.items()} for row in range(rows)]

    def error_of(content: bytes) -> float:
        """The worse of both back ends, since an application may use either."""
        try:
            runs = [interpreter.run(content, end, examples) for end in interpreter.BACK_ENDS]
        except (RuntimeError, ValueError) as error:
            raise PrunerError(f"LiteRT cannot run the exported model: {error}") from error
        return float(np.max([_relative_error(outputs, expected) for outputs in runs]))

    dense = _convert(model, specs, int8)
    sparse, weights = encode_sparse(dense)
    error = error_of(sparse)
    # Quantization has an error of its own, to which the sparse kernels should add little.
    if not error <= _FLOAT_TOLERANCE + (2 * error_of(dense) if int8 else 0):
        raise PrunerError(
            f"the exported model's outputs differ from the Keras model's by {error:.1%}, "
            "so it was not written"
        )
    timed_sparse, timed_dense = interpreter.measure([sparse, dense], examples[0])
    return sparse, ExportReport(timed_sparse, timed_dense, error, tuple(weights))


def _input_specs(model: keras.Model, samples: Any) -> Any:
    """The model's inputs, in the structure that it takes, with any batch size."""
    if not (isinstance(model, keras.Model) and model.built):
        raise PrunerError(f"expected a built Keras 3 model or a .keras file, got {model!r}")
    if isinstance(model, keras.Sequential):
        inputs = model.inputs[0]
    elif isinstance(model, keras.Function):
        inputs = model.input
    elif samples is None:
        raise PrunerError("a subclassed model does not declare its inputs; pass samples=")
    else:
        inputs = tf.nest.map_structure(np.asarray, samples)
    specs = [
        tf.TensorSpec(
            (None, *x.shape[1:]),
            "float32" if keras.backend.is_float_dtype(x.dtype) else x.dtype,
            getattr(x, "name", f"input_{position}"),
        )
        for position, x in enumerate(tf.nest.flatten(inputs))
    ]
    return tf.nest.pack_sequence_as(inputs, specs)


def _example_batch(specs: Any, samples: Any) -> dict[str, NDArray[Any]]:
    flat = tf.nest.flatten(specs)
    if samples is None:
        arrays = [_random_values(spec) for spec in flat]
    else:
        arrays = [np.atleast_1d(values)[:_EXAMPLES] for values in tf.nest.flatten(samples)]
        shapes = [array.shape for array in arrays]
        fit = len(shapes) == len(flat) and all(
            spec.shape.is_compatible_with(shape) and shape[0] == shapes[0][0] > 0
            for spec, shape in zip(flat, shapes, strict=True)
        )
        if not fit:
            wanted = [tuple(spec.shape) for spec in flat]
            raise PrunerError(f"samples must be a batch of arrays of shapes {wanted}")
    return {
        spec.name: array.astype(spec.dtype.as_numpy_dtype)
        for spec, array in zip(flat, arrays, strict=True)
    }


def _random_values(spec: tf.TensorSpec) -> NDArray[Any]:
    shape = (_EXAMPLES, *(size or _UNKNOWN_AXIS for size in spec.shape[1:]))
    values = np.random.default_rng(0).random(shape)
    # Only 0 and 1 are sure to be valid as token ids and as masks.
    return values if spec.dtype.is_floating else values.round()


def _keras_outputs(model: keras.Model, inputs: Any) -> Arrays:
    """Run the model, and name its outputs as a SavedModel signature does."""
    try:
        outputs = model(inputs, training=False)
    except (ValueError, tf.errors.OpError) as error:
        raise PrunerError(
            f"the model fails on the example input: {cause_of(error)}\n"
            "Give it real input with pruner.export_litert(model, output, samples=batch)"
        ) from error
    if not isinstance(outputs, Mapping):
        outputs = {f"output_{index}": y for index, y in enumerate(tf.nest.flatten(outputs))}
    arrays = {name: np.asarray(y, np.float64) for name, y in outputs.items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise PrunerError("the model's outputs hold NaN or infinity, so no export can be checked")
    return arrays


def _relative_error(outputs: list[Arrays], expected: Arrays) -> float:
    errors = [
        np.linalg.norm(np.concatenate([output[name].ravel() for output in outputs]) - y.ravel())
        / (np.linalg.norm(y) or 1)
        for name, y in expected.items()
    ]
    return float(np.max(errors))


def _convert(model: keras.Model, specs: Any, int8: bool) -> bytes:
    # LiteRT has loops only over tensors of known size. A state size marks a recurrent cell.
    layers = (weight.layer for weight in model_weights(model))
    loops = any(hasattr(own, "state_size") or isinstance(own, BlockSparseDense) for own in layers)
    signature = tf.nest.map_structure(
        lambda spec: tf.TensorSpec((1 if loops else None, *spec.shape[1:]), spec.dtype, spec.name),
        specs,
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dense.tflite")
        try:
            model.export(
                path,
                format="litert",
                verbose=False,
                input_signature=[signature],
                optimizations=[tf.lite.Optimize.DEFAULT] if int8 else [],
                # Keras also allows TensorFlow's own ops, which LiteRT's runtime lacks.
                target_spec={"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]},
            )
        except Exception as error:  # The converter's own class is private.
            missing = re.findall(r"(?:TF Select|Custom) ops: (.*)", str(error))
            cause = f"it has no {', '.join(missing)}" if missing else cause_of(error)
            raise PrunerError(f"the model cannot be converted for LiteRT: {cause}") from error
        return path.read_bytes()
