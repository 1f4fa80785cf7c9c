"""Converts a model to LiteRT, encodes its zeros, and checks and times the result."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import flatbuffers  # type: ignore[import-untyped]
import numpy as np
import tensorflow as tf
from ai_edge_litert.tools import flatbuffer_utils

from pruner.errors import PrunerError
from pruner.inference.arrays import Arrays
from pruner.inference.examples import CHECKED, make_examples
from pruner.inference.litert import converter, interpreter
from pruner.inference.litert.check import Check
from pruner.inference.litert.child import Child, ChildError
from pruner.inference.litert.report import ExportReport
from pruner.inference.litert.sparse_encoding import encode_sparse
from pruner.inference.litert.weight_names import WeightNames
from pruner.inference.sources.protocol import Source, graph_name
from pruner.models.errors import cause_of

Mode = Literal["float32", "int8", "sparse int8", "full integer"]

_TOO_LARGE = (
    "the file would exceed 2 GiB, which is the most that can be exported; "
    "prune further, quantize, or export the model in parts"
)
_INTEGER_NEEDS = (
    "\nA full-integer export needs an integer form of every op, and unroll=True in recurrent "
    "layers; --int8 (int8=True) needs neither"
)


def convert_checked(source: Source, mode: Mode) -> tuple[bytes, ExportReport]:
    examples = make_examples(source.inputs, source.batches)
    _check_size(source, mode)
    with Child(converter.__name__) as child:
        check = Check(source, examples[:CHECKED], child)
        dense = _convert(source, mode, examples, child)
        model = flatbuffer_utils.read_model_from_bytearray(dense)
        if _restore_input_names(model, source):
            dense = _pack(model)
        weights = encode_sparse(model, WeightNames(source.weights()), mode == "sparse int8")
        encoded = {weight.dtype for weight in weights if weight.encoding != "dense"}
        content = _pack(model) if encoded else dense

        if mode == "float32":
            error = check.float_error(content)
        else:
            runtimes = interpreter.LITERT_RUNTIMES if "int8" in encoded else interpreter.RUNTIMES
            error = check.int8_error(content, dense, runtimes)
        try:
            sparse_time, dense_time = child.call(interpreter.measure, [content, dense], examples[0])
        except ChildError as failure:
            raise PrunerError(f"LiteRT cannot time the exported model: {failure}") from failure
    return content, ExportReport(sparse_time, dense_time, error, tuple(weights))


def _check_size(source: Source, mode: Mode) -> None:
    """Refuse before the conversion if the weights that are not zero are already too many."""
    kept = sum(np.count_nonzero(values) for _, values in source.weights())
    if kept * (4 if mode == "float32" else 1) > flatbuffers.Builder.MAX_BUFFER_SIZE:
        raise PrunerError(_TOO_LARGE)


def _pack(model: Any) -> bytes:
    try:
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    except flatbuffers.builder.BuilderSizeError as error:
        raise PrunerError(_TOO_LARGE) from error


def _convert(source: Source, mode: Mode, examples: Sequence[Arrays], child: Child) -> bytes:
    full_integer, names = mode == "full integer", _graph_names(source)
    calibration = [{names[name]: x for name, x in xs.items()} for xs in examples if full_integer]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # Compilers for microcontrollers and NPUs plan their memory ahead of time.
            folder, signature = source.saved_model(Path(scratch), fixed_batch=full_integer)
            return child.call(converter.convert, folder, signature, mode != "float32", calibration)
        except Exception as error:  # Tracing runs the user's code.
            message = f"the model cannot be converted for LiteRT: {cause_of(error)}"
            raise PrunerError(message + (_INTEGER_NEEDS if full_integer else "")) from error


def _graph_names(source: Source) -> dict[str, str]:
    specs = tf.nest.flatten(source.inputs)
    return {spec.name: graph_name(spec, position) for position, spec in enumerate(specs)}


def _restore_input_names(model: Any, source: Source) -> bool:
    """Give the file's signature the names that no graph can hold. Return whether there are any."""
    originals = {new.encode(): old for old, new in _graph_names(source).items() if new != old}
    for entry in model.signatureDefs[0].inputs:
        entry.name = originals.get(entry.name, entry.name)
    return bool(originals)
