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


def run_integers(x):
    signature = Interpreter("m.tflite").get_signature_runner()
    ((name, source),) = signature.get_input_details().items()
    scale, zero_point = source["quantization"]
    y = signature(**{name: np.clip(np.round(x / scale + zero_point), -128, 127).astype(np.int8)})
    scale, zero_point = signature.get_output_details()["output_0"]["quantization"]
    return (y["output_0"].astype(float) - zero_point) * scale
