"""Exports a pruned Keras model for LiteRT. Bad paths are refused before TensorFlow loads."""

import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pruner.errors import PrunerError, PruningWarning
from pruner.formats.output import check_suffix, staged_output
from pruner.recipes.paths import user_path

if TYPE_CHECKING:
    import keras

    from pruner.inference.litert.export import Mode
    from pruner.inference.litert.report import ExportReport
    from pruner.inference.sources.protocol import Source

_NOTABLE_ERROR = 0.05
_KERAS_FOLDER = ("config.json", "metadata.json")
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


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
    if find_spec("ai_edge_litert") is None:
        raise PrunerError(
            "export needs the `litert` extra; in the project's folder, run: pip install '.[litert]'"
        )
    if Path(output).suffix.lower() != ".tflite":
        raise PrunerError(f"the output must end in .tflite, not {output}")
    check_suffix(output, ".tflite")
    mode = _mode(int8, sparse_int8, full_integer, samples)
    sources = [_model_path(model)] if isinstance(model, str | os.PathLike) else []
    with staged_output(output, inputs=sources, force=force) as staged:
        from pruner.inference.litert.export import convert_checked

        content, report = convert_checked(_open(sources[0] if sources else model, samples), mode)
        staged.write_bytes(content)

    messages = report.obstacles()
    if report.error > _NOTABLE_ERROR:
        messages.append(f"int8 changes the outputs by {report.error:.0%}; check the accuracy")
    for message in messages:
        warnings.warn(message, PruningWarning, stacklevel=2)
    return report


def _mode(int8: bool, sparse_int8: bool, full_integer: bool, samples: Any) -> "Mode":
    if not full_integer:
        return "sparse int8" if sparse_int8 else "int8" if int8 else "float32"
    if sparse_int8:
        raise PrunerError(
            "a full-integer file stores every weight; choose either --full-integer "
            "(full_integer=True) or --sparse-int8 (sparse_int8=True)"
        )
    if samples is None:
        raise PrunerError(
            "a full-integer export takes the ranges of its activations from real input; "
            "give some with --samples (samples=)"
        )
    return "full integer"


def _model_path(location: str | os.PathLike[str]) -> Path:
    path = user_path(location)
    if not path.exists():
        raise PrunerError(f"{path} does not exist")
    if path.name in _SAVED_MODEL_FILES:
        return path.parent
    is_keras = path.suffix == ".keras" or all((path / name).exists() for name in _KERAS_FOLDER)
    if not (is_keras or _is_saved_model(path)):
        raise PrunerError(
            f"export needs a whole model, as a .keras file or folder or a SavedModel, not {path}"
        )
    return path


def _is_saved_model(path: Path) -> bool:
    return any((path / name).exists() for name in _SAVED_MODEL_FILES)


def _open(model: "keras.Model | Path", samples: Any) -> "Source":
    from pruner.inference.sources.keras import KerasSource
    from pruner.inference.sources.saved_model import SavedModelSource
    from pruner.models.keras.loading import load_safely

    if not isinstance(model, Path):
        return KerasSource(model, samples)
    if _is_saved_model(model):
        return SavedModelSource(model, samples)
    return KerasSource(load_safely(model, instead="pruner.export_litert(model, output)"), samples)
