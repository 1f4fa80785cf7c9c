"""Runs the file m.tflite as a user would."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tests.pruner.inference.sparse_models import random_input


def run_file(*arrays, runtime=Interpreter, **named):
    signature = runtime("m.tflite").get_signature_runner()
    return signature(**(named or dict(zip(signature.get_input_details(), arrays, strict=True))))


def assert_close(found, expected, tolerance=1e-5):
    assert np.linalg.norm(found - np.asarray(expected)) <= tolerance * np.linalg.norm(expected)


def assert_file_matches(model, tolerance=1e-5, batch=3, runtime=Interpreter):
    x = random_input(batch, *model.input_shape[1:])
    assert_close(run_file(x, runtime=runtime)["output_0"], model(x), tolerance)
