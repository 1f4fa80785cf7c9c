"""A .tflite file that is loaded in LiteRT with its default settings, on one thread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pruner.data.runnable import Runnable
from pruner.errors import PrunerError
from pruner.inference.exported_file import ExportedFile, FileInput
from pruner.inference.litert import interpreter
from pruner.inference.sources.protocol import Arrays
from pruner.models.errors import cause_of


class LiteRTFile(ExportedFile):
    """It is timed on one sample at a time, as a device runs it."""

    threads = 1

    def __init__(self, path: Path, like: Runnable) -> None:
        with _calling_litert(f"load {path.name}"):
            self._model = interpreter.load(path.read_bytes())
        inputs = {name: _described(details) for name, details in self._model.inputs.items()}
        super().__init__(path, like, inputs, timed_batch_size=1)

    def run_named(self, feed: Arrays) -> Arrays:
        with _calling_litert(f"run {self.path.name}"):
            return self._model.run(feed)

    def _time_named(self, feed: Arrays) -> float:
        with _calling_litert(f"run {self.path.name}"):
            self._model.set_inputs(feed)
            interpreter.release_vector_registers()
            return self._model.timed_call()


def _described(details: Mapping[str, Any]) -> FileInput:
    scale, _ = details["quantization"]
    shape = tuple(None if size < 0 else int(size) for size in details["shape_signature"])
    return FileInput(np.float32 if scale else details["dtype"], shape)


@contextmanager
def _calling_litert(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise PrunerError(f"LiteRT cannot {action}: {cause_of(error)}") from error
