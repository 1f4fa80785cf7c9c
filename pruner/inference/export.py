"""Exports a pruned Keras model for LiteRT. Bad paths are refused before TensorFlow loads."""

import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pruner.errors import PrunerError, PruningWarning
from pruner.formats.output import staged_output

if TYPE_CHECKING:
    import keras

    from pruner.inference.export_report import ExportReport

_NOTABLE_ERROR = 0.05


def export_litert(
    model: "keras.Model | str | os.PathLike[str]",
    output: str | os.PathLike[str],
    *,
    int8: bool = False,
    samples: Any = None,
    force: bool = False,
) -> "ExportReport":
    """Write a `.tflite` file that stores only kept blocks, and compare it with a dense export.

    The file appears only if its outputs match the Keras model's. A `PruningWarning` says what
    to change if pruned weights cannot run faster.

    Args:
        model: A Keras model, or the path of a `.keras` file.
        output: Where to write.
        int8: Quantize the weights to 8 bits. Inputs and outputs keep their types.
        samples: A batch of inputs, as `model` takes them, for the check and the timing. The
            default is random values. A subclassed model needs this.
        force: Replace an existing output.
    """
    if find_spec("ai_edge_litert") is None:
        raise PrunerError(
            "export needs the `litert` extra; in the project's folder, run: pip install '.[litert]'"
        )
    if Path(output).suffix.lower() != ".tflite":
        raise PrunerError(f"the output must end in .tflite, not {output}")
    sources = [_keras_file(model)] if isinstance(model, str | os.PathLike) else []
    with staged_output(output, inputs=sources, force=force) as staged:
        from pruner.inference.litert import convert_checked
        from pruner.models.keras.errors import load_safely

        if sources:
            model = load_safely(sources[0], instead="pruner.export_litert(model, output)")
        content, report = convert_checked(model, int8, samples)
        staged.write_bytes(content)

    messages = report.obstacles()
    if not messages and all(weight.encoding == "dense" for weight in report.weights):
        recipe = "configs/litert-int8.yaml" if int8 else "configs/litert-float.yaml"
        messages.append(f"no kernel is sparse enough to gain from; prune it first, as in {recipe}")
    if report.error > _NOTABLE_ERROR:
        messages.append(f"int8 changes the outputs by {report.error:.0%}; check the accuracy")
    for message in messages:
        warnings.warn(message, PruningWarning, stacklevel=2)
    return report


def _keras_file(location: str | os.PathLike[str]) -> Path:
    path = Path(location).expanduser()
    if not path.exists():
        raise PrunerError(f"{path} does not exist")
    if path.suffix != ".keras":
        raise PrunerError(f"export needs a whole model in a .keras file, not {path}")
    return path
