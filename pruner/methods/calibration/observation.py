"""Orders a model's kernels into stages, and gathers what each stage's layers see."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from pruner.errors import PrunerError
from pruner.methods.calibration.statistics import Moments
from pruner.models.graph.replay import Replay, downstream
from pruner.models.keras.tracing import Trace
from pruner.models.keras.weights import ModelWeight
from pruner.models.linear import LinearForm, output_bias
from pruner.models.spool import Spool
from pruner.ops.pooling import wide_type


@dataclass(frozen=True)
class Stage:
    """Layers that multiply the same rows, as query, key and value do, and so share statistics."""

    form: LinearForm
    weights: list[ModelWeight]
    inputs: list[tf.Tensor]
    """One for each time that the layers are called."""
    skip: tf.Tensor | None
    """What the model adds to the output of the stage's only layer: a skip connection."""

    @property
    def names(self) -> list[str]:
        return [weight.info.name for weight in self.weights]

    @property
    def tensors(self) -> list[tf.Tensor]:
        return self.inputs if self.skip is None else [*self.inputs, self.skip]


@dataclass(frozen=True)
class Observed:
    """A layer's input in the pruned model, and the output that would match the dense model."""

    moments: Moments
    energy: float
    """The sum of squares of the dense output, with its bias and any skip connection."""

    def relative_error(self, matrices: tf.Tensor, shift: Any = 0.0) -> float | None:
        error = self.moments.squared_error(matrices, shift)
        return math.sqrt(error / self.energy) if self.energy else None


def plan_stages(
    trace: Trace, weights: Mapping[str, ModelWeight], forms: Mapping[str, LinearForm]
) -> list[Stage]:
    """Put the kernels in `forms` in the order in which the model reaches them."""
    names = [name for name in trace.calls if name in forms]
    stages: dict[object, Stage] = {}
    for index, name in enumerate(names):
        form, calls, skip = forms[name], trace.calls[name], None
        is_linear = weights[name].layer.activation in (None, keras.activations.linear)
        if is_linear and form.outputs_last and form.groups == len(calls.outputs) == 1:
            skip = _added_to(calls.outputs[0], [trace.kernel(later) for later in names[index:]])
        key = (form, *(x.name for x in calls.inputs)) if skip is None else name
        stages.setdefault(key, Stage(form, [], calls.inputs, skip)).weights.append(weights[name])
    return list(stages.values())


def _added_to(output: tf.Tensor, unsettled: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """The other term, if `output` is only added to something that is final by then."""
    uses = [op for op in output.consumers() if op.type != "Shape"]
    if [op.type for op in uses] != ["AddV2"]:
        return None
    other = uses[0].inputs[uses[0].inputs[0] is output]
    return other if other.shape == output.shape and other.op not in downstream(unsettled) else None


class Observer:
    """Walks through the stages once. Between two of them, the caller prunes the first."""

    def __init__(self, trace: Trace, stages: Sequence[Stage], batches: Spool) -> None:
        self.replay = Replay(trace, batches)
        self._trace = trace
        self._waiting = list(stages)

    def moments(self, stage: Stage, on_batch: Callable[[int], None]) -> dict[str, Observed]:
        """Gather what the layers of the next stage need, telling how many batches are done."""
        kernels = [stage.form.matrices(widened(w.variable.value)) for w in stage.weights]
        joined = tf.concat(kernels, axis=2)
        biases = tf.concat([*map(_bias_row, stage.weights, kernels)], axis=2)
        moments, energies = Moments(), tf.zeros(joined.shape[2], tf.float64)
        for done, (dense, pruned) in enumerate(self._advance(stage), start=1):
            for x, y, full in _examples(stage, joined, dense, pruned):
                moments.add(x, y)
                energies += tf.cast(tf.reduce_sum(tf.square(full + biases), [0, 1]), tf.float64)
            on_batch(done)
        _check_usable(stage, moments.count and moments.is_finite())

        observed, start = {}, 0
        for name, kernel in zip(stage.names, kernels, strict=True):
            stop = start + kernel.shape[2]
            energy = float(tf.reduce_sum(energies[start:stop]))
            observed[name], start = Observed(moments.columns(start, stop), energy), stop
        return observed

    def mean_squares(self, stage: Stage) -> tf.Tensor:
        """Of each input of the next stage, as `[groups, features, 1]`: far cheaper than moments."""
        total, count = 0.0, 0
        for dense, _ in self._advance(stage):
            for inputs in dense[: len(stage.inputs)]:
                for piece in stage.form.pieces(inputs):
                    rows = stage.form.rows(widened(inputs[piece]))
                    total += tf.cast(tf.reduce_sum(tf.square(rows), axis=1), tf.float64)
                    count += rows.shape[1]
        _check_usable(stage, count and tf.math.is_finite(tf.reduce_sum(total)))
        return tf.expand_dims(total / count, -1)

    def close(self) -> None:
        self.replay.close()

    def _advance(self, stage: Stage) -> Iterator[tuple[list[tf.Tensor], list[tf.Tensor]]]:
        unsettled = [self._trace.kernel(name) for s in self._waiting for name in s.names]
        del self._waiting[0]
        later = [tensor for s in self._waiting for tensor in s.tensors]
        return self.replay.advance(stage.tensors, later, unsettled)


def dense_mean_squares(
    trace: Trace, stages: Sequence[Stage], batches: Spool
) -> dict[str, tf.Tensor]:
    """The mean square of each input of each kernel, from one pass of the dense model."""
    found: dict[str, tf.Tensor] = {}
    with closing(Observer(trace, stages, batches)) as observer:
        for stage in stages:
            found |= dict.fromkeys(stage.names, observer.mean_squares(stage))
    return found


def widened(values: tf.Tensor) -> tf.Tensor:
    """Half precision and integers as float32."""
    values = tf.convert_to_tensor(values)
    return tf.cast(values, wide_type(values.dtype))


def _bias_row(weight: ModelWeight, matrices: tf.Tensor) -> tf.Tensor:
    zeros, bias = tf.zeros_like(matrices[:, :1]), output_bias(weight)
    return zeros if bias is None else tf.reshape(tf.cast(bias, zeros.dtype), zeros.shape)


def _examples(
    stage: Stage, kernels: tf.Tensor, dense: Sequence[tf.Tensor], pruned: Sequence[tf.Tensor]
) -> Iterator[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
    """Yield the pruned model's rows, their targets, and the dense output without its bias."""
    for call in range(len(stage.inputs)):
        for piece in stage.form.pieces(dense[call]):
            x = dense_x = stage.form.rows(tf.cast(dense[call][piece], kernels.dtype))
            if pruned is not dense:
                x = stage.form.rows(tf.cast(pruned[call][piece], kernels.dtype))
            y = full = dense_x @ kernels
            if stage.skip is not None and tf.size(dense[-1][piece]) == tf.size(y):
                # The sum is what must stay, so the layer also makes up for the other term's error.
                dense_skip, pruned_skip = (
                    tf.reshape(tf.cast(values[-1][piece], y.dtype), y.shape)
                    for values in (dense, pruned)
                )
                full = y + dense_skip
                y = full - pruned_skip
            yield x, y, full


def _check_usable(stage: Stage, usable: object) -> None:
    if not usable:
        raise PrunerError(
            f"on the calibration data, the input of {stage.names[0]} is empty, overflows or "
            "holds NaN; check that the data is scaled as it was in training"
        )
