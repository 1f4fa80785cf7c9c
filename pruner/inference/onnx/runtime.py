"""Exports, checks and opens .onnx files. `Runtime` in runtimes.py documents the functions."""

import shutil
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, cast

import onnx

from pruner.data import Samples
from pruner.errors import PrunerError
from pruner.inference.check import (
    FLOAT_TOLERANCE,
    CheckResult,
    check_within,
    expected_outputs,
    int8_warnings,
    relative_error,
    repeatable_outputs,
)
from pruner.inference.examples import calibration_examples, check_examples
from pruner.inference.onnx import quantization
from pruner.inference.onnx.file import OnnxFile
from pruner.inference.onnx.graph import int8_share
from pruner.inference.onnx.report import OnnxReport
from pruner.inference.runtimes import ONNX, Quantize, samples_needed
from pruner.inference.sources import check_tensorflow_model, tensorflow_source
from pruner.inference.sources.protocol import Arrays, Source
from pruner.models.protocol import Model

if TYPE_CHECKING:
    from pruner.models.transformers.model import TransformersModel

File = OnnxFile

_CALIBRATION_SAMPLES, _CALIBRATION_BATCH = 128, 8
_CHECKED_SAMPLES, _CHECKED_LANGUAGE_SAMPLES = 8, 2  # The logits of a long text take 200 MB.
# A transformer's outputs can move by a tenth with no loss of accuracy. On random input they lie
# nearer to zero, so the same change is a larger share of them.
_NOTABLE_INT8_ERROR, _NOTABLE_INT8_ERROR_ON_RANDOM_INPUT = 0.2, 0.5
_LARGEST_INT8_ERROR = 0.9
"""Outputs of all zeros would have an error of 1."""
_LEAST_INT8_SHARE = 0.5
_NO_CACHE = (
    "the file has no key-value cache, so it suits scoring text; generating with it computes the "
    "whole text again for each new token"
)


class ConvertedFile(OnnxFile):
    """A file that `export` has just written."""

    float_graph: Path | None = None
    """The file that it was quantized from."""
    int8_share = 0.0


def check_model(model: Model, quantize: Quantize | None, has_samples: bool) -> None:
    if model.parameters * (1 if quantize else 4) > onnx.checker.MAXIMUM_PROTOBUF:
        advice = "" if quantize else "; with int8 it would be a quarter of that size"
        raise PrunerError(f"the model would exceed 2 GiB, which one .onnx file cannot{advice}")
    if _runs_on_torch(model):
        _source_and_writer(model, None)
    else:
        check_tensorflow_model(model, has_samples=has_samples)
    if quantize and not has_samples and _source_and_writer(model, None)[0].has_convolutions():
        raise samples_needed(quantization.CONVOLUTIONS_IN_INT8)


def export(
    model: Model, path: Path, quantize: Quantize | None, samples: Samples | None
) -> ConvertedFile:
    source, write_graph = _source_and_writer(model, samples)
    # The float graph serves the check, so its folder lasts as long as the returned object.
    folder = TemporaryDirectory(prefix="pruner-")
    graph = Path(folder.name, path.name)
    try:
        write_graph(graph)
        if quantize:
            share = _quantize(graph, path, source, samples)
            file = ConvertedFile(path, model)
            file.float_graph, file.int8_share = graph, share
        elif len(list(graph.parent.iterdir())) > 1:
            raise PrunerError("the model exceeds 2 GiB, which one .onnx file cannot; use int8")
        else:
            shutil.move(graph, path)
            file = ConvertedFile(path, model)
    except BaseException:
        folder.cleanup()
        raise
    weakref.finalize(file, folder.cleanup)
    return file


def check(file: ConvertedFile, model: Model, samples: Samples | None) -> CheckResult:
    """Check the conversion in float32, where int8's own error cannot hide a fault, then int8."""
    source, _ = _source_and_writer(model, samples)
    count = _CHECKED_LANGUAGE_SAMPLES if model.task == "language" else _CHECKED_SAMPLES
    examples = check_examples(source, samples, file.fixed_batch_size, count)
    expected = repeatable_outputs(source, examples)

    float_file = OnnxFile(file.float_graph, model) if file.float_graph else file
    error = _error(float_file, examples, expected)
    check_within(error, FLOAT_TOLERANCE, ONNX.name)
    if samples and model.input_spec.tokenizer:  # A language model's samples all have one length.
        others = source.random_batches(count)
        other_error = _error(float_file, others, expected_outputs(source, others))
        check_within(other_error, FLOAT_TOLERANCE, ONNX.name)

    warnings = [_NO_CACHE] if model.task == "language" and _runs_on_torch(model) else []
    if prompt := model.input_spec.prompt:
        warnings.append(
            f"the file takes tokens, so put the model's prompt {prompt!r} before each text that "
            "you tokenize, and pad on the right"
        )
    if file.float_graph:
        error = _error(file, examples, expected)
        if not error <= _LARGEST_INT8_ERROR:
            raise PrunerError(
                f"int8 changes this model's outputs by {error:.0%}, so the file was not written; "
                "export it without int8"
            )
        notable = _NOTABLE_INT8_ERROR if samples else _NOTABLE_INT8_ERROR_ON_RANDOM_INPUT
        warnings += int8_warnings(error, notable, file.int8_share)
    return CheckResult(error, warnings)


def report(file: ConvertedFile, model: Model, samples: Samples | None, error: float) -> OnnxReport:
    inputs, outputs = tuple(file.inputs), tuple(file.output_names)
    return OnnxReport(file.size, inputs, outputs, file.int8_share, error)


def _runs_on_torch(model: Model) -> bool:
    return hasattr(model, "exportable_module")


def _source_and_writer(
    model: Model, samples: Samples | None
) -> tuple[Source, Callable[[Path], None]]:
    """Return the model as a source, and the function that writes its float32 graph to a path."""
    # Each framework's exporter is imported only for a model that needs it.
    if _runs_on_torch(model):
        from pruner.inference.onnx import from_torch
        from pruner.inference.sources.transformers import TransformersSource

        module = TransformersSource(cast("TransformersModel", model), samples)
        return module, partial(from_torch.write_graph, module)
    from pruner.inference.onnx import from_tensorflow

    function = tensorflow_source(model, samples)
    return function, partial(from_tensorflow.write_graph, function)


def _quantize(graph: Path, output: Path, source: Source, samples: Samples | None) -> float:
    """Write `graph` to `output` in int8, and return the share of its weights that became int8."""
    batch_size = source.fixed_batch_size or _CALIBRATION_BATCH
    examples = None
    if samples:
        examples = calibration_examples(source, samples, batch_size, _CALIBRATION_SAMPLES)
    with TemporaryDirectory(prefix="pruner-") as scratch:
        quantization.quantize(graph, output, Path(scratch), examples)
    share = int8_share(output)
    if share < _LEAST_INT8_SHARE:
        raise PrunerError(
            f"only {share:.0%} of the weights can become int8, because ONNX Runtime has no int8 "
            "form of the ops that use the rest; export the model without int8"
        )
    return share


def _error(file: OnnxFile, examples: list[Arrays], expected: list[Arrays]) -> float:
    """Return the file's relative error. Its outputs are in the order of the expected ones."""
    found = (dict(zip(expected[0], file.run_named(x).values(), strict=True)) for x in examples)
    return relative_error(examples, found, expected)
