"""Compares the outputs of a LiteRT file, in each runtime, with those of its model."""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from pruner.errors import PrunerError
from pruner.inference.arrays import Arrays
from pruner.inference.litert import interpreter
from pruner.inference.litert.child import Child, ChildError
from pruner.inference.sources.protocol import Source
from pruner.models.errors import cause_of
from pruner.models.precision import full_precision

_FLOAT_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.02
"""Runtimes round differently, so one may be this much worse than twice the best."""


class Check:
    def __init__(self, source: Source, examples: Sequence[Arrays], child: Child) -> None:
        self._examples, self._child = examples, child
        *self._expected, again = _outputs(source, [*examples, examples[0]])
        if _relative_error([again], self._expected[:1]) > _FLOAT_TOLERANCE:
            raise PrunerError(
                "the model gives other outputs each time that it is called, so no export can be "
                "checked; make its state or its random numbers an input"
            )

    def float_error(self, content: bytes) -> float:
        """The error in the worst runtime, unless that is too large."""
        return _worst(self._errors(content, interpreter.RUNTIMES), _FLOAT_TOLERANCE)

    def int8_error(self, content: bytes, dense: bytes, runtimes: Iterable[str]) -> float:
        """Quantization has an error of its own, to which no runtime or encoding should add much."""
        least = min(self._errors(dense, interpreter.LITERT_RUNTIMES).values())
        return _worst(self._errors(content, runtimes), 2 * least + _INT8_TOLERANCE)

    def _errors(self, content: bytes, runtimes: Iterable[str]) -> dict[str, float]:
        errors = {}
        for runtime in runtimes:
            try:
                outputs = self._child.call(interpreter.run, content, runtime, self._examples)
            except ChildError as error:
                raise PrunerError(f"{runtime} cannot run the exported model: {error}") from error
            errors[runtime] = _relative_error(outputs, self._expected)
        return errors


def _worst(errors: dict[str, float], allowed: float) -> float:
    for runtime, error in errors.items():
        if not error <= allowed:
            raise PrunerError(
                f"in {runtime}, the exported model's outputs differ from the original's by "
                f"{error:.1%}, so it was not written"
            )
    return max(errors.values())


def _outputs(source: Source, examples: Sequence[Arrays]) -> list[Arrays]:
    try:
        with full_precision():
            calls = source.run(examples)
    except (ValueError, tf.errors.OpError) as error:
        raise PrunerError(
            f"the model fails on the example input: {cause_of(error)}\n"
            "Give it real input with --samples (samples=)"
        ) from error
    outputs: list[Arrays] = [{name: np.asarray(y, float) for name, y in ys.items()} for ys in calls]
    if not all(np.isfinite(y).all() for ys in outputs for y in ys.values()):
        raise PrunerError("the model's outputs hold NaN or infinity, so no export can be checked")
    return outputs


def _relative_error(outputs: Sequence[Arrays], expected: Sequence[Arrays]) -> float:
    """The relative L2 error of the worst output, over all examples."""
    errors = []
    for name in expected[0]:
        found, wanted = (
            np.concatenate([y[name].ravel() for y in ys]) for ys in (outputs, expected)
        )
        errors.append(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1))
    return float(np.max(errors))
