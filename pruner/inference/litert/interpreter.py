"""Runs and times LiteRT models, on one thread."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

from pruner.inference.arrays import Arrays

BACK_ENDS = {
    "default": OpResolverType.AUTO,
    "XNNPACK off": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
}
LITERT_RUNTIMES = {
    "LiteRT": Interpreter,
    "LiteRT with XNNPACK off": partial(
        Interpreter, experimental_op_resolver_type=BACK_ENDS["XNNPACK off"]
    ),
}
RUNTIMES = {**LITERT_RUNTIMES, "tf.lite.Interpreter": tf.lite.Interpreter}
_ROUNDS = 7
_BURST_SECONDS = 0.02


@dataclass(frozen=True)
class Measurement:
    """A file's size in bytes, and its median latency on the faster of the two CPU back ends."""

    size: int
    seconds: float
    back_end: str


def run(model: bytes, runtime: str, examples: Sequence[Arrays]) -> list[Arrays]:
    """Return the outputs for each example. Quantized inputs and outputs pass as real values."""
    signature = RUNTIMES[runtime](model_content=model).get_signature_runner()
    return [_invoke(signature, example) for example in examples]


def measure(models: Sequence[bytes], example: Arrays) -> list[Measurement]:
    """Time the models in turns, so that a change in the machine's load hits all alike."""
    interpreters = {(model, end): _load(model, end) for model in models for end in BACK_ENDS}
    for interpreter in interpreters.values():
        _invoke(interpreter.get_signature_runner(), example)  # This leaves the input in place.
    samples: dict[tuple[bytes, str], list[float]] = defaultdict(list)
    for _ in range(_ROUNDS):
        for key, interpreter in interpreters.items():
            samples[key].append(statistics.median(_burst(interpreter)))
    fastest = [
        min((statistics.median(samples[model, end]), end) for end in BACK_ENDS) for model in models
    ]
    return [Measurement(len(model), *best) for model, best in zip(models, fastest, strict=True)]


def _invoke(signature: Any, example: Arrays) -> Arrays:
    inputs, outputs = signature.get_input_details(), signature.get_output_details()
    results = signature(**{name: _quantized(x, inputs[name]) for name, x in example.items()})
    return {name: _dequantized(y, outputs[name]) for name, y in results.items()}


def _quantized(values: NDArray[Any], details: Mapping[str, Any]) -> Any:
    scale, zero_point = details["quantization"]
    if not scale:
        return values
    limits = np.iinfo(details["dtype"])
    return np.clip(np.round(values / scale) + zero_point, limits.min, limits.max).astype(
        limits.dtype
    )


def _dequantized(values: NDArray[Any], details: Mapping[str, Any]) -> Any:
    scale, zero_point = details["quantization"]
    return (values.astype(np.float32) - zero_point) * scale if scale else values


def _load(model: bytes, back_end: str) -> Interpreter:
    return Interpreter(
        model_content=model, num_threads=1, experimental_op_resolver_type=BACK_ENDS[back_end]
    )


def _burst(interpreter: Interpreter) -> Iterator[float]:
    """Yield the seconds of consecutive calls, so that the CPU's cache holds this model alone."""
    # XNNPACK can leave the wide registers in use, which slows a later SSE kernel, such as the
    # sparse int8 one, fourfold. Any vector loop of NumPy's ends by releasing them.
    np.sqrt(np.ones(256, np.float32) * 2)
    end = time.perf_counter() + _BURST_SECONDS
    while True:
        start = time.perf_counter()
        interpreter.invoke()
        yield time.perf_counter() - start
        if start > end:
            return
