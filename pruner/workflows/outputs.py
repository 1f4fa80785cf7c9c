"""The forms in which a run delivers its model. Each is a `methods.search.space.Output`."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pruner.data import Samples
from pruner.evaluation.evaluator import Evaluator
from pruner.formats.folders import bytes_in
from pruner.inference.exported_file import ExportedFile
from pruner.inference.runtimes import Quantize, Runtime
from pruner.methods.edits import Edits
from pruner.methods.outcome import Outcome
from pruner.models.protocol import Model
from pruner.reporting.comparison import Comparison
from pruner.reporting.progress import Progress

Write = Callable[[Outcome, Path], None]
"""Writes a pruned model, in its own format, into an empty folder."""

_EXPORT_TIMING_SECONDS = 5


class NativeOutput:
    """The model in the format that it came in, or in memory."""

    timings = 4

    def __init__(self, model: Model, write: Write) -> None:
        self.dense, self._write = model, write

    def runnable(self, outcome: Outcome) -> Model:
        return outcome.applied_to(self.dense)

    def size(self, outcome: Outcome) -> int:
        with tempfile.TemporaryDirectory() as folder:
            self._write(outcome, Path(folder))
            return bytes_in(Path(folder))

    def check(self, outcome: Outcome) -> list[str]:
        return []

    def with_gains(self, found: Comparison, outcome: Outcome, evaluator: Evaluator) -> Comparison:
        """Add to a comparison a fresh timing, and the ratio of the parameter counts."""
        goal = outcome.context.plan.recipe.goal
        size = self.size(outcome) if goal and goal.max_size else None
        if not outcome.edits.changes_shapes:
            return found.with_gain(file_size=size)
        pruned = self.runnable(outcome)
        smaller = self.dense.parameters / pruned.parameters
        return found.with_gain(evaluator.speedup(pruned), smaller, file_size=size)


class ExportedOutput:
    """The model as a file for a runtime. An outcome is exported once, however often it is used."""

    timings = 2  # Each needs an export.

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        quantize: Quantize | None,
        path: Path,
        progress: Progress,
    ) -> None:
        """`path` is where `publish` puts the file."""
        self.calibration: Samples | None = None
        """Gives the ranges of any activations that are quantized ahead of time."""
        self.checking: Samples | None = None
        self._model, self._runtime, self._quantize = model, runtime, quantize
        self._path, self._progress = path, progress
        self._folder = tempfile.TemporaryDirectory()
        self._files: weakref.WeakKeyDictionary[Edits, ExportedFile] = weakref.WeakKeyDictionary()

    @cached_property
    def dense(self) -> ExportedFile:
        return self._export(self._model, "Exporting the dense model")

    def runnable(self, outcome: Outcome) -> ExportedFile:
        if outcome.edits not in self._files:
            self._files[outcome.edits] = self._export(outcome.applied_to(self._model), "Exporting")
        return self._files[outcome.edits]

    def size(self, outcome: Outcome) -> int:
        return self.runnable(outcome).size

    def check(self, outcome: Outcome) -> list[str]:
        """Raise an error unless the file gives the pruned model's outputs. Return warnings."""
        file, pruned = self.runnable(outcome), outcome.applied_to(self._model)
        self._progress.begin("Checking the file")
        return self._runtime.check(file, pruned, self.checking)

    def with_gains(self, found: Comparison, outcome: Outcome, evaluator: Evaluator) -> Comparison:
        """Add to a comparison what pruning gained over exporting alone, from fresh timings."""
        file, dense = self.runnable(outcome), self.dense
        self._progress.begin("Timing the file")
        return found.with_gain(
            evaluator.speedup(file, baseline=dense),
            dense.size / file.size,
            baseline="dense export",
            file_size=file.size,
            export_times_faster=evaluator.speedup(dense, _EXPORT_TIMING_SECONDS).times_faster,
            quantization_drop=evaluator.compare(dense).drop if self._quantize else None,
        )

    def publish(self, outcome: Outcome) -> None:
        """Move the very file that was checked and measured, with any that belong to it."""
        for path in self.runnable(outcome).path.parent.iterdir():
            shutil.move(path, self._path.with_name(path.name))

    def close(self) -> None:
        self._folder.cleanup()

    def _export(self, model: Model, stage: str) -> ExportedFile:
        self._progress.begin(stage)
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        file = self._runtime.export(
            model, folder / self._path.name, self._quantize, self.calibration
        )
        weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
        return file


AnyOutput = NativeOutput | ExportedOutput
