"""Runs and reads the file m.onnx as a user would."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

FILE = Path("m.onnx")


def session():
    onnx.checker.check_model(FILE)
    return onnxruntime.InferenceSession(FILE)


def run_file(*arrays, **named):
    loaded = session()
    names = [entry.name for entry in loaded.get_inputs()]
    return loaded.run(None, named or dict(zip(names, arrays, strict=True)))


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert np.linalg.norm(found - np.asarray(expected)) <= tolerance * np.linalg.norm(expected)


def ops_that_run():
    """Count the ops of the graph as the runtime executes it, after its fusions."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 4
    onnxruntime.InferenceSession(FILE, options)
    return Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)
