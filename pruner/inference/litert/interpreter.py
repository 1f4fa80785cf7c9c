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

from pruner.inference.sources.protocol import Arrays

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


class LoadedModel:
    """The main graph of a model in an interpreter, with inputs and outputs under their names."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        key = next(iter(interpreter.get_signature_list()), None)
        named_inputs, named_outputs = _signature_details(interpreter, key) if key else ({}, {})
        self.inputs = _by_name(inputs, named_inputs)
        self._outputs = _by_name(outputs, named_outputs)
        self._shapes: list[tuple[int, ...]] | None = None

    def set_inputs(self, example: Arrays) -> None:
        shapes = [example[name].shape for name in self.inputs]
        if shapes != self._shapes:
            self._shapes = None
            for details, shape in zip(self.inputs.values(), shapes, strict=True):
                self._interpreter.resize_tensor_input(details["index"], shape)
            self._interpreter.allocate_tensors()
            self._shapes = shapes
        for name, details in self.inputs.items():
            self._interpreter.set_tensor(details["index"], _quantized(example[name], details))

    def timed_call(self) -> float:
        """Run on the inputs that were set last, and return the seconds that it took."""
        start = time.perf_counter()
        self._interpreter.invoke()
        return time.perf_counter() - start

    def run(self, example: Arrays) -> Arrays:
        """Return the outputs for a batch. Quantized inputs and outputs pass as real values."""
        self.set_inputs(example)
        self._interpreter.invoke()
        return {
            name: _dequantized(self._interpreter.get_tensor(details["index"]), details)
            for name, details in self._outputs.items()
        }


def run(model: bytes, runtime: str, examples: Sequence[Arrays]) -> list[Arrays]:
    """Return the outputs for each example, in the runtime of that name."""
    return list(map(LoadedModel(RUNTIMES[runtime](model_content=model)).run, examples))


def measure(models: Sequence[bytes], example: Arrays) -> list[Measurement]:
    """Time the models in turns, so that a change in the machine's load hits all alike."""
    interpreters = {(model, end): load(model, end) for model in models for end in BACK_ENDS}
    for interpreter in interpreters.values():
        interpreter.set_inputs(example)
    samples: dict[tuple[bytes, str], list[float]] = defaultdict(list)
    for _ in range(_ROUNDS):
        for key, interpreter in interpreters.items():
            samples[key].append(statistics.median(_burst(interpreter)))
    fastest = [
        min((statistics.median(samples[model, end]), end) for end in BACK_ENDS) for model in models
    ]
    return [Measurement(len(model), *best) for model, best in zip(models, fastest, strict=True)]


def load(model: bytes, back_end: str = "default") -> LoadedModel:
    resolver = BACK_ENDS[back_end]
    return LoadedModel(
        Interpreter(model_content=model, num_threads=1, experimental_op_resolver_type=resolver)
    )


def release_vector_registers() -> None:
    """Call this before a timing.

    XNNPACK can leave the wide registers in use, which slows a later SSE kernel, such as the sparse
    int8 one, fourfold. Any vector loop of NumPy's ends by releasing them.
    """
    np.sqrt(np.ones(256, np.float32) * 2)


def _signature_details(interpreter: Any, key: str) -> tuple[Any, Any]:
    """An interpreter cannot allocate tensors while a runner exists, so this one is dropped."""
    runner = interpreter.get_signature_runner(key)
    return runner.get_input_details(), runner.get_output_details()


def _by_name(tensors: list[Any], signature: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the order of `tensors`, and use the signature's names for them where it has any."""
    return {
        name: tensor
        for tensor in tensors
        for name in [n for n, entry in signature.items() if entry["index"] == tensor["index"]]
        or [tensor["name"]]
    }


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


def _burst(model: LoadedModel) -> Iterator[float]:
    """Yield the seconds of consecutive calls, so that the CPU's cache holds this model alone."""
    release_vector_registers()
    end = time.perf_counter() + _BURST_SECONDS
    yield model.timed_call()
    while time.perf_counter() < end:
        yield model.timed_call()
