"""The runtimes that a model can be exported for, behind one interface.

This module imports no framework, so a request that cannot be met is refused at once.
"""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from pruner.errors import PrunerError, require_extra
from pruner.models import is_hugging_face

if TYPE_CHECKING:
    from pruner.data import Samples
    from pruner.data.runnable import Runnable
    from pruner.inference.exported_file import ExportedFile
    from pruner.models.protocol import Model

Quantize = Literal["int8", "sparse-int8", "full-integer"]


@dataclass(frozen=True)
class Runtime:
    """A library that runs exported files. Wherever `quantize` is None, the file is in float32."""

    name: str
    suffix: str
    extra: str
    """The extra of this package that installs it, and the name of its package in `inference`."""
    libraries: tuple[str, ...]
    """The modules that the extra provides."""
    quantizations: tuple[Quantize, ...]
    skips_zeros: bool
    """Whether blocks of zeros can make a file smaller or faster."""
    takes_hugging_face: bool

    @property
    def module(self) -> ModuleType:
        """The module that does the work of the methods below. It imports the runtime's libraries.

        It has `check_model`, `export`, `check`, `report`, and the class `File` of an opened file.
        """
        return importlib.import_module(f"pruner.inference.{self.extra}.runtime")

    def check_request(
        self, quantize: Quantize | None, *, source: Path | None, has_samples: bool
    ) -> None:
        """Refuse what is known to fail, before the model at the path `source` is loaded."""
        if source and is_hugging_face(source) and not self.takes_hugging_face:
            raise PrunerError(
                f"a Hugging Face model cannot be exported as {self.suffix}; "
                "give the output a name that ends in .onnx"
            )
        if quantize and quantize not in self.quantizations:
            raise PrunerError(
                f"{quantize} is only for .tflite files; for {self.suffix}, choose "
                f"{' or '.join(self.quantizations)}"
            )
        self._check_installed()
        if quantize == "full-integer" and not has_samples:
            raise samples_needed("a full-integer export")

    def check_model(self, model: "Model", quantize: Quantize | None, *, has_samples: bool) -> None:
        """Refuse a loaded model that is known not to export, without trying to."""
        self.module.check_model(model, quantize, has_samples)

    def export(
        self, model: "Model", path: Path, quantize: Quantize | None, samples: "Samples | None"
    ) -> "ExportedFile":
        """Write `model` to `path`, and open that file. It is neither checked nor timed.

        `samples` give the ranges of any activations that are quantized ahead of time.
        """
        file: ExportedFile = self.module.export(model, path, quantize, samples)
        return file

    def check(self, file: "ExportedFile", model: "Model", samples: "Samples | None") -> list[str]:
        """Raise unless a file from `export` gives the outputs of `model`, and return warnings.

        Without `samples`, the two are compared on random input.
        """
        return list(self.module.check(file, model, samples).warnings)

    def open(self, path: Path, like: "Runnable") -> "ExportedFile":
        """Load an existing file, to be run on the batches that are prepared for `like`."""
        self._check_installed()
        if not path.is_file():
            raise PrunerError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        file: ExportedFile = self.module.File(path, like)
        return file

    def _check_installed(self) -> None:
        require_extra(self.extra, self.libraries, f"a {self.suffix} file")


LITERT = Runtime(
    name="LiteRT",
    suffix=".tflite",
    extra="litert",
    libraries=("ai_edge_litert",),
    quantizations=("int8", "sparse-int8", "full-integer"),
    skips_zeros=True,
    takes_hugging_face=False,
)
ONNX = Runtime(
    name="ONNX Runtime",
    suffix=".onnx",
    extra="onnx",
    libraries=("onnx", "onnx_ir", "onnxruntime", "tf2onnx"),
    quantizations=("int8",),
    skips_zeros=False,
    takes_hugging_face=True,
)


def runtime_for(path: str | os.PathLike[str]) -> Runtime | None:
    """Return the runtime that runs a file of this name, or None if it is no exported file."""
    suffix = Path(path).suffix.lower()
    return next((runtime for runtime in (LITERT, ONNX) if runtime.suffix == suffix), None)


def samples_needed(what: str) -> PrunerError:
    return PrunerError(
        f"{what} takes the ranges of its activations from real input; give some with --samples "
        "(samples=), or as a recipe's `calibration`"
    )
