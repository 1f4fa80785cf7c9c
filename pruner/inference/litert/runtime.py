"""Exports, checks and opens .tflite files. `Runtime` in runtimes.py documents the functions."""

import math
from pathlib import Path

from pruner.data import Samples
from pruner.data.batches import Batch
from pruner.data.runnable import Runnable
from pruner.errors import PrunerError
from pruner.inference.check import (
    FLOAT_TOLERANCE,
    CheckResult,
    check_within,
    int8_warnings,
    relative_error,
    repeatable_outputs,
)
from pruner.inference.examples import check_examples
from pruner.inference.litert import interpreter
from pruner.inference.litert.child import Child, ChildError
from pruner.inference.litert.conversion import Conversion, convert
from pruner.inference.litert.file import LiteRTFile
from pruner.inference.litert.report import ExportReport, obstacle_warnings
from pruner.inference.runtimes import Quantize
from pruner.inference.sources import check_tensorflow_model, tensorflow_source
from pruner.models.protocol import Model

File = LiteRTFile

_CHILD = Child(interpreter.__name__)
_NOTABLE_INT8_ERROR = 0.05
_INT8_TOLERANCE = 0.02
"""Runtimes round differently, so one may be this much worse than twice the best."""
_SMALLEST_QUANTIZED_KERNEL = 1024
"""The converter leaves kernels with fewer weights in float32, which costs little."""


class ConvertedFile(LiteRTFile):
    """A file that `export` has just written."""

    def __init__(self, path: Path, like: Runnable, conversion: Conversion) -> None:
        super().__init__(path, like)
        self.conversion = conversion


def check_model(model: Model, quantize: Quantize | None, has_samples: bool) -> None:
    check_tensorflow_model(model, has_samples=has_samples)


def export(
    model: Model, path: Path, quantize: Quantize | None, samples: Samples | None
) -> ConvertedFile:
    with _CHILD.running():
        conversion = convert(tensorflow_source(model, samples), quantize, samples, _CHILD)
    path.write_bytes(conversion.content)
    return ConvertedFile(path, model, conversion)


def check(file: ConvertedFile, model: Model, samples: Samples | None) -> CheckResult:
    """Run the file in each runtime that can load it, in a child process in case one crashes."""
    source, conversion = tensorflow_source(model, samples), file.conversion
    examples = check_examples(source, samples, file.fixed_batch_size)
    expected = repeatable_outputs(source, examples)

    def error_in(runtime: str, content: bytes) -> float:
        try:
            found = _CHILD.call(interpreter.run, content, runtime, examples)
        except ChildError as error:
            raise PrunerError(f"{runtime} cannot run the exported model: {error}") from error
        return relative_error(examples, found, expected)

    allowed = FLOAT_TOLERANCE
    if conversion.quantize:
        # Quantizing has an error of its own, to which no runtime or encoding should add much.
        least = min(error_in(name, conversion.dense) for name in interpreter.LITERT_RUNTIMES)
        allowed = 2 * least + _INT8_TOLERANCE
    is_sparse_int8 = any(w.dtype == "int8" and w.encoding != "dense" for w in conversion.weights)
    worst = 0.0
    for runtime in interpreter.LITERT_RUNTIMES if is_sparse_int8 else interpreter.RUNTIMES:
        error = error_in(runtime, conversion.content)
        check_within(error, allowed, runtime)
        worst = max(worst, error)

    warnings = obstacle_warnings(conversion.weights)
    if conversion.quantize:
        warnings += int8_warnings(worst, _NOTABLE_INT8_ERROR, _int8_share(conversion))
    return CheckResult(worst, warnings)


def report(
    file: ConvertedFile, model: Model, samples: Samples | None, error: float
) -> ExportReport:
    """Time the file beside one that stores every zero, on the smallest batch that they take."""
    conversion = file.conversion
    example = check_examples(tensorflow_source(model, samples), samples, file.fixed_batch_size)[0]
    try:
        contents = [conversion.content, conversion.dense]
        sparse, dense = _CHILD.call(interpreter.measure, contents, example)
    except ChildError as failure:
        raise PrunerError(f"LiteRT cannot time the exported model: {failure}") from failure
    return ExportReport(sparse, dense, error, conversion.weights, Batch(example).size)


def _int8_share(conversion: Conversion) -> float:
    sizes = [(math.prod(weight.shape), weight.dtype) for weight in conversion.weights]
    large = [(size, dtype) for size, dtype in sizes if size >= _SMALLEST_QUANTIZED_KERNEL]
    total = sum(size for size, _ in large)
    return sum(size for size, dtype in large if dtype == "int8") / total if total else 1
