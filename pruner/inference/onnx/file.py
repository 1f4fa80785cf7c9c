"""An .onnx file that is loaded in ONNX Runtime with its default settings, on the CPU."""

import os
from pathlib import Path
from time import perf_counter
from typing import Any

import onnx
import onnxruntime

from pruner.data.runnable import Runnable
from pruner.inference.exported_file import ExportedFile, FileInput
from pruner.inference.onnx.library import calling_onnx, quiet_options
from pruner.inference.sources.protocol import Arrays


class OnnxFile(ExportedFile):
    """It computes on as many threads as the model `like`, so that their times can be compared."""

    def __init__(self, path: Path, like: Runnable) -> None:
        options = quiet_options()
        self.threads = options.intra_op_num_threads = like.threads or os.cpu_count() or 1
        with calling_onnx(f"ONNX Runtime cannot load {path.name}"):
            providers = ["CPUExecutionProvider"]
            self._session = onnxruntime.InferenceSession(path, options, providers)
            inputs = {entry.name: _described(entry) for entry in self._session.get_inputs()}
        self.output_names: list[str] = [entry.name for entry in self._session.get_outputs()]
        super().__init__(path, like, inputs)

    def run_named(self, feed: Arrays) -> Arrays:
        with calling_onnx(f"ONNX Runtime cannot run {self.path.name}"):
            return dict(zip(self.output_names, self._session.run(None, feed), strict=True))

    def _time_named(self, feed: Arrays) -> float:
        with calling_onnx(f"ONNX Runtime cannot run {self.path.name}"):
            start = perf_counter()
            self._session.run(None, feed)
            return perf_counter() - start


def _described(entry: Any) -> FileInput:
    """Convert a description such as `tensor(float)` of the shape `["batch", 3]`."""
    element = onnx.TensorProto.DataType.Value(entry.type.removeprefix("tensor(")[:-1].upper())
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in entry.shape)
    return FileInput(onnx.helper.tensor_dtype_to_np_dtype(element), shape)
