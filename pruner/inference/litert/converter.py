"""Calls TensorFlow's converter, which crashes on some models and so runs in a child process."""

import re
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from pruner.errors import PrunerError
from pruner.inference.sources.protocol import Arrays
from pruner.models.errors import cause_of


def convert(folder: Path, signature: str, int8: bool, calibration: Sequence[Arrays]) -> bytes:
    """Convert a SavedModel to the bytes of a dense .tflite file.

    `int8` quantizes the weights. With `calibration` inputs, which give the ranges of activations,
    the activations, inputs and outputs are quantized too.
    """
    try:
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), [signature])
        if int8:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if calibration:
            converter.representative_dataset = lambda: calibration
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
            converter.inference_input_type = converter.inference_output_type = tf.int8
        return bytes(converter.convert())
    except Exception as error:  # The converter's exception class is private.
        raise PrunerError(_cause(error)) from error


def _cause(error: Exception) -> str:
    if "TensorListReserve" in str(error):
        return (
            "it has a loop, as a recurrent layer does, over tensors of unknown size; give its "
            "inputs a fixed length, and save a SavedModel with an input_signature for a batch of 1"
        )
    missing = ", ".join(re.findall(r"(?:TF Select|Custom) ops: (.*)", str(error)))
    if not missing:
        return cause_of(error)
    if other := re.search(r"tf\.\w+\(.*x(b?)f(16|64)>", str(error)):
        dtype = f"{other[1]}float{other[2]}"
        return f"it has no {missing} for {dtype}; export a model that computes in float32"
    return f"it has no {missing}"
