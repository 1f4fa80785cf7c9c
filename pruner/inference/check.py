"""What the checks of both runtimes share: the model's own outputs, and errors against them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from pruner.data.request import MASK
from pruner.errors import PrunerError
from pruner.inference.sources.protocol import Arrays, Source
from pruner.models.errors import cause_of
from pruner.models.precision import full_precision

FLOAT_TOLERANCE = 1e-3
_NOTABLE_FLOAT_SHARE = 0.2


@dataclass(frozen=True)
class CheckResult:
    error: float
    """The relative L2 error of the file's worst output against the model's."""
    warnings: list[str]


def relative_error(
    examples: Sequence[Arrays], found: Iterable[Arrays], expected: Iterable[Arrays]
) -> float:
    """Return the relative L2 error of the worst output, over all examples without their padding.

    It is NaN if the file gave NaN, and infinite if an output has the wrong shape.
    """
    squared_errors: dict[str, float] = defaultdict(float)
    squared_norms: dict[str, float] = defaultdict(float)
    for example, outputs, wanted_outputs in zip(examples, found, expected, strict=True):
        mask = example.get(MASK)
        for name, wanted in wanted_outputs.items():
            if outputs[name].shape != wanted.shape:
                return np.inf
            wanted = wanted.astype(np.promote_types(wanted.dtype, np.float32), copy=False)
            difference = outputs[name] - wanted
            if mask is not None and wanted.shape[: mask.ndim] == mask.shape:
                difference, wanted = difference[mask != 0], wanted[mask != 0]
            squared_errors[name] += float(np.linalg.norm(difference.ravel())) ** 2
            squared_norms[name] += float(np.linalg.norm(wanted.ravel())) ** 2
    ratios = [error / (squared_norms[name] or 1) for name, error in squared_errors.items()]
    return float(np.sqrt(np.max(ratios)))


def expected_outputs(source: Source, examples: list[Arrays]) -> list[Arrays]:
    """Run the model on each example in turn, in full float32 precision."""
    try:
        with full_precision():
            outputs = source.run(examples)
    except (ValueError, tf.errors.OpError) as error:
        raise PrunerError(
            f"the model fails on the example input ({cause_of(error)}); "
            "give it real input with --samples (samples=)"
        ) from error
    if not all(np.isfinite(y).all() for ys in outputs for y in ys.values()):
        raise PrunerError("the model's outputs hold NaN or infinity, so no export can be checked")
    return outputs


def repeatable_outputs(source: Source, examples: list[Arrays]) -> list[Arrays]:
    """Return `expected_outputs`, but refuse a model whose outputs change from call to call."""
    first, second = expected_outputs(source, [examples[0], examples[0]])
    if relative_error(examples[:1], [first], [second]) > FLOAT_TOLERANCE:
        raise PrunerError(
            "the model gives other outputs each time that it is called, so no export can be "
            "checked; make its state or its random numbers an input"
        )
    return expected_outputs(source, examples)


def check_within(error: float, allowed: float, runtime: str) -> None:
    if not error <= allowed:
        amount = f" by {error:.1%}" if np.isfinite(error) else ""
        raise PrunerError(
            f"in {runtime}, the exported model's outputs differ from the original's{amount}, so "
            "it was not written"
        )


def int8_warnings(error: float, notable_error: float, int8_share: float) -> list[str]:
    """Warn if quantizing changed the outputs much, or left many of the weights in float32."""
    warnings = []
    if error > notable_error:
        warnings.append(f"int8 changes the outputs by {error:.0%}; check the accuracy")
    if 1 - int8_share > _NOTABLE_FLOAT_SHARE:
        warnings.append(
            f"{1 - int8_share:.0%} of the weights stay in float32, because the runtime has no "
            "int8 form of the ops that use them"
        )
    return warnings
