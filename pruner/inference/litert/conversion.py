"""Converts a model to the bytes of a .tflite file, without the zeros that LiteRT can skip."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers  # type: ignore[import-untyped]
import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from pruner.data import Samples
from pruner.errors import PrunerError
from pruner.inference.examples import calibration_examples
from pruner.inference.litert import converter
from pruner.inference.litert.child import Child
from pruner.inference.litert.sparse_encoding import ExportedWeight, encode_sparse
from pruner.inference.litert.weight_names import WeightNames
from pruner.inference.runtimes import Quantize
from pruner.inference.sources.protocol import Arrays
from pruner.inference.sources.tensorflow import TensorFlowSource
from pruner.models.errors import cause_of

_CALIBRATION_SAMPLES = 512
_TOO_LARGE = (
    "the file would exceed 2 GiB, which is the most that can be exported; "
    "prune further, quantize, or export the model in parts"
)
_INTEGER_NEEDS = (
    ". A full-integer export needs an integer form of every op, and unroll=True in recurrent "
    "layers; int8 needs neither"
)


@dataclass(frozen=True)
class Conversion:
    content: bytes
    dense: bytes
    """The same model with every zero stored, as TensorFlow's converter writes it."""
    weights: tuple[ExportedWeight, ...]
    quantize: Quantize | None


def convert(
    source: TensorFlowSource, quantize: Quantize | None, samples: Samples | None, child: Child
) -> Conversion:
    """Convert `source` in `child`. Only a full-integer conversion reads `samples`."""
    _check_size(source, bytes_per_weight=1 if quantize else 4)
    calibration = _calibration(source, samples) if samples and quantize == "full-integer" else []
    dense = _convert_dense(source, quantize is not None, calibration, child)
    model = flatbuffer_utils.read_model_from_bytearray(dense)
    if _restore_names_and_order(model, source):
        dense = _pack(model)
    weights = encode_sparse(model, WeightNames(source.weights()), quantize == "sparse-int8")
    is_encoded = any(weight.encoding != "dense" for weight in weights)
    return Conversion(_pack(model) if is_encoded else dense, dense, tuple(weights), quantize)


def _check_size(source: TensorFlowSource, bytes_per_weight: int) -> None:
    """Refuse before the conversion if the weights that are not zero are already too many."""
    kept = sum(np.count_nonzero(values) for _, values in source.weights())
    if kept * bytes_per_weight > flatbuffers.Builder.MAX_BUFFER_SIZE:
        raise PrunerError(_TOO_LARGE)


def _calibration(source: TensorFlowSource, samples: Samples) -> list[Arrays]:
    names = source.graph_names()
    batch_size = source.fixed_batch_size or 1
    examples = calibration_examples(source, samples, batch_size, _CALIBRATION_SAMPLES)
    return [{names[name]: values for name, values in example.items()} for example in examples]


def _convert_dense(
    source: TensorFlowSource, int8: bool, calibration: list[Arrays], child: Child
) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # Compilers for microcontrollers and NPUs plan their memory ahead of time.
            folder, signature = source.saved_model(Path(scratch), fixed_batch=bool(calibration))
            return child.call(converter.convert, folder, signature, int8, calibration)
        except Exception as error:  # Tracing runs the user's code.
            message = f"the model cannot be converted for LiteRT: {cause_of(error)}"
            raise PrunerError(message + (_INTEGER_NEEDS if calibration else "")) from error


def _restore_names_and_order(model: Any, source: TensorFlowSource) -> bool:
    """Give inputs and outputs the model's names and order. Return whether anything changed."""
    signature, changed = model.signatureDefs[0], False
    graph = model.subgraphs[signature.subgraphIndex]
    originals = {new.encode(): old.encode() for old, new in source.graph_names().items()}
    for entry in signature.inputs:
        changed |= entry.name != originals[entry.name]
        entry.name = originals[entry.name]
    for side, names in (("inputs", list(source.graph_names())), ("outputs", source.output_names)):
        indices = {entry.name.decode(): entry.tensorIndex for entry in getattr(signature, side)}
        ordered = [indices[name] for name in names if name in indices]
        changed |= ordered != list(getattr(graph, side))
        setattr(graph, side, ordered)
    return changed


def _pack(model: Any) -> bytes:
    try:
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    except flatbuffers.builder.BuilderSizeError as error:
        raise PrunerError(_TOO_LARGE) from error
