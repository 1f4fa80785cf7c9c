"""Exports a model as it is, with no pruning. Bad requests are refused before a framework loads."""

import os
import warnings
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pruner.errors import PrunerError, PruningWarning
from pruner.formats import locate, open_checkpoint
from pruner.formats.output import check_suffix, staged_output
from pruner.inference.runtimes import LITERT, ONNX, Quantize, Runtime
from pruner.models import KINDS
from pruner.models.torch_modes import default_torch_modes

if TYPE_CHECKING:
    import keras

    from pruner.inference.litert.report import ExportReport
    from pruner.inference.onnx.report import OnnxReport
    from pruner.models.protocol import Model


def export_litert(
    model: "keras.Model | str | os.PathLike[str]",
    output: str | os.PathLike[str],
    *,
    int8: bool = False,
    sparse_int8: bool = False,
    full_integer: bool = False,
    samples: Any = None,
    force: bool = False,
) -> "ExportReport":
    """Write a `.tflite` file that stores only kept blocks, and compare it with a dense export.

    The file appears only if its outputs match the model's, in LiteRT and in TensorFlow's own
    interpreter. A `PruningWarning` says what to change if pruned weights cannot run faster.

    Args:
        model: A Keras model, or the path of a `.keras` file or folder or of a SavedModel.
        output: Where to write.
        int8: Quantize the weights to 8 bits. Inputs and outputs keep their types.
        sparse_int8: As `int8`, and leave out the zero blocks of those weights too. Runtimes
            older than LiteRT 2.4.1 refuse such a file.
        full_integer: Quantize weights, activations, inputs and outputs to 8 bits, with ranges
            from `samples`. Zeros gain nothing in such a file.
        samples: Inputs for the check and the timing, in any form that `calibration=` takes, or
            the path of an .npz file. The default is random values. A subclassed model and
            `full_integer` need real ones.
        force: Replace an existing output.
    """
    quantize = _litert_quantization(int8, sparse_int8, full_integer)
    return cast("ExportReport", _export(LITERT, model, output, quantize, samples, force))


def export_onnx(
    model: "keras.Model | str | os.PathLike[str]",
    output: str | os.PathLike[str],
    *,
    int8: bool = False,
    samples: Any = None,
    force: bool = False,
) -> "OnnxReport":
    """Write an `.onnx` file that takes any batch size and any length of text.

    The file appears only if ONNX Runtime gives the model's outputs, at several input shapes.

    Args:
        model: A Keras model, `hf://org/name`, or the path of a Hugging Face folder, of a `.keras`
            file or folder, or of a SavedModel.
        output: Where to write.
        int8: Quantize the weights and the products to 8 bits. Inputs and outputs keep their types.
        samples: Inputs for the check, in any form that `calibration=` takes, or the path of a data
            file. The default is random values. A subclassed Keras model needs real ones, and so
            does `int8` for a model with convolutions, whose ranges come from them.
        force: Replace an existing output.
    """
    quantize: Quantize | None = "int8" if int8 else None
    return cast("OnnxReport", _export(ONNX, model, output, quantize, samples, force))


def _litert_quantization(int8: bool, sparse_int8: bool, full_integer: bool) -> Quantize | None:
    if full_integer and sparse_int8:
        raise PrunerError(
            "a full-integer file stores every weight; choose either --full-integer "
            "(full_integer=True) or --sparse-int8 (sparse_int8=True)"
        )
    if full_integer:
        return "full-integer"
    return "sparse-int8" if sparse_int8 else "int8" if int8 else None


def _export(
    runtime: Runtime,
    model: Any,
    output: str | os.PathLike[str],
    quantize: Quantize | None,
    samples: Any,
    force: bool,
) -> object:
    """Write a file that becomes `output` if it passes its check, and return its report."""
    if Path(output).suffix.lower() != runtime.suffix:
        raise PrunerError(f"the output must end in {runtime.suffix}, not {output}")
    check_suffix(output, runtime.suffix)
    source = locate(model) if isinstance(model, str | os.PathLike) else None
    runtime.check_request(quantize, source=source, has_samples=samples is not None)
    with default_torch_modes(), ExitStack() as stack:
        inputs = [source] if source else []
        path = stack.enter_context(staged_output(output, inputs=inputs, force=force))
        opened = _open_path(source, stack) if source else _open_keras(model)
        runtime.check_model(opened, quantize, has_samples=samples is not None)
        if samples is not None:
            from pruner.data import load_samples
            from pruner.evaluation.evaluator import check_scale

            samples = load_samples(samples, opened, purpose="calibration")
            stack.enter_context(closing(samples))
            if quantize:  # Wrong ranges would ruin the file, and it would still pass its check.
                check_scale(opened, samples)
        file = runtime.export(opened, path, quantize, samples)
        checked = runtime.module.check(file, opened, samples)
        report = runtime.module.report(file, opened, samples, checked.error)
    for message in checked.warnings:
        warnings.warn(message, PruningWarning, stacklevel=3)
    return report


def _open_path(path: Path, stack: ExitStack) -> "Model":
    if not path.exists():
        raise PrunerError(f"{path} does not exist")
    for kind in KINDS:
        if kind.matches(path):
            return kind.open(path, stack.enter_context(open_checkpoint(path)))
    raise PrunerError(
        "export needs a whole model, as a .keras file or folder, a SavedModel or a Hugging Face "
        f"folder, not {path}"
    )


def _open_keras(model: Any) -> "Model":
    import keras

    from pruner.models.keras.model import KerasModel

    if not isinstance(model, keras.Layer):
        raise PrunerError(
            f"export takes a Keras model or a path, not a {type(model).__name__}; save it, and "
            "give its path"
        )
    return KerasModel(model)
