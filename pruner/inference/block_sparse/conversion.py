"""Replaces a model's layers with block-sparse ones, wherever they are, if that is faster."""

import math
import warnings
from collections import Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pruner._internals import own_weights
from pruner.errors import PrunerError, PruningWarning
from pruner.inference.block_sparse import gain, running
from pruner.inference.block_sparse._internals import compile_arguments
from pruner.inference.block_sparse.base import BlockSparseLayer
from pruner.inference.block_sparse.convolution import BlockSparseConv
from pruner.inference.block_sparse.dense import BlockSparseDense
from pruner.inference.block_sparse.einsum import BlockSparseEinsumDense
from pruner.inference.block_sparse.report import ConversionReport
from pruner.inference.block_sparse.saving import converted_class
from pruner.inference.block_sparse.structure import copy_with, named_layers
from pruner.models.keras._internals import layers_within
from pruner.packing.blocks import find_tiling

_KINDS = (BlockSparseDense, BlockSparseEinsumDense, BlockSparseConv)
_PRUNED_SHARE = 0.1
"""A layer with more zeros than this counts as pruned."""

Layers = dict[str, keras.Layer]


def to_block_sparse(model: keras.Model, samples: Any = None) -> keras.Model:
    """Return a model with the same outputs, which skips the zero blocks of its kernels.

    Dense, EinsumDense and 1×1 convolution layers are converted, also inside attention, nested
    models and custom layers. `model` is not changed, and shares its other weights with the result.
    The result's `block_sparse_report` lists each layer that was passed over, with the reason.

    Args:
        model: A built Keras model of any kind.
        samples: One batch of inputs, of the size that the model will serve. Each distinct layer
            is then timed at that size, and converted only if it gains. Without `samples`, its size
            and its sparsity decide.
    """
    if not (isinstance(model, keras.Model) and model.built):
        raise PrunerError(
            f"expected a built Keras model, got {model!r}; call a model once to build it, and "
            "convert a single layer with BlockSparseDense.from_dense(layer)"
        )
    batch = None if samples is None else running.as_batch(samples)
    expected = None if batch is None else running.run(model, batch)

    dense = {name: layer for name, layer in named_layers(model).items() if _has_kernel(layer)}
    sparse, reasons = _convert_layers(model, dense, will_be_timed=batch is not None)
    timings = {} if batch is None else _time_layers(model, dense, sparse, batch)
    for name in list(sparse) if batch is not None else []:
        timing = timings.get(name)
        if reason := timing.why_no_gain() if timing else "the samples do not reach it":
            reasons[name] = reason
            del sparse[name]

    result = _replace(model, dense, sparse)
    if sparse:
        _check_outputs(model, result, batch, expected)
    if model.compiled:
        _compile_like(model, result)
    result.block_sparse_report = report = ConversionReport(
        converted=list(sparse),
        passed_over={name: reasons[name] for name in dense if name in reasons},
        times_faster={name: timing.times_faster for name, timing in timings.items()},
    )
    if not sparse:
        advice = "large layers gain when pruned with `sparsity: 0.9` and `block: [32, 32]`"
        warnings.warn(f"{report}\n{advice}", PruningWarning, stacklevel=2)
    elif any(_is_pruned(dense[name]) for name in reasons):
        warnings.warn(str(report), PruningWarning, stacklevel=2)
    return result


def _convert_layers(
    model: keras.Model, dense: Layers, will_be_timed: bool
) -> tuple[Layers, dict[str, str]]:
    """Return the block-sparse layers that may gain, and why each other layer is passed over."""
    owners = Counter(id(weight) for layer in layers_within(model) for weight in own_weights(layer))
    sparse, reasons = {}, {}
    for name, layer in dense.items():
        kind = next((kind for kind in _KINDS if isinstance(layer, kind.replaces)), None)
        if kind is None:
            reasons[name] = f"{type(layer).__name__} has no block-sparse form"
        elif reason := kind.why_not(layer):
            reasons[name] = reason
        elif any(owners[id(weight)] > 1 for weight in own_weights(layer)):
            reasons[name] = "it shares a weight with another layer"
        elif not _is_pruned(layer):
            reasons[name] = "it is not pruned"
        else:
            matrix = kind.matrix_of(layer)
            tiling, kept = find_tiling(matrix)
            height, width = tiling.block
            if reason := gain.why_no_gain(
                matrix.size, 1 - kept / matrix.size, width, will_be_timed
            ):
                reasons[name] = reason
            else:
                sparse[name] = kind.from_dense(layer, (height, width))
    return sparse, reasons


def _time_layers(
    model: keras.Model, dense: Layers, sparse: Layers, batch: Any
) -> dict[str, gain.Timing]:
    """Time the layers that `batch` reaches. Layers of like shapes and sparsity are timed once."""
    shapes = running.input_shapes(_replace(model, dense, sparse), batch, sparse.values())
    measured: dict[object, gain.Timing] = {}
    timings = {}
    for name, layer in sparse.items():
        if id(layer) in shapes:
            config = layer.get_config() | {"name": None, "groups": None}
            # Steps of a tenth in the number of stored weights.
            size = round(math.log(layer.count_params(), 1.1))
            layer_shapes = sorted(set(shapes[id(layer)]))
            key = repr((config, size, layer_shapes))
            if key not in measured:
                measured[key] = gain.time_layers(dense[name], layer, layer_shapes)
            timings[name] = measured[key]
    return timings


def _replace(model: keras.Model, dense: Layers, sparse: Layers) -> keras.Model:
    replacements = {id(dense[name]): layer for name, layer in sparse.items()}
    return copy_with(model, replacements, converted_class if sparse else lambda kind: kind)


def _check_outputs(
    model: keras.Model, result: keras.Model, batch: Any, expected: list[Any] | None
) -> None:
    """Refuse a model whose code treats a block-sparse layer otherwise than the dense one."""
    if expected is None:
        if all(type(layer).__module__.startswith("keras.") for layer in layers_within(model)):
            return
        try:
            batch = running.made_up_batch(model)
            expected = running.run(model, batch)
        except (AttributeError, PrunerError, tf.errors.OpError):
            return  # It declares no inputs, or takes only real ones.
    is_half = any("16" in layer.compute_dtype for layer in layers_within(model))
    tolerance = 0.1 if is_half else 0.01
    if running.outputs_agree(expected, running.run(result, batch), tolerance):
        return
    if running.outputs_agree(expected, running.run(model, batch), tolerance / 10):  # Not random.
        raise PrunerError(
            "the converted model would give other outputs, because a custom layer treats a "
            "block-sparse layer otherwise than a dense one, as with `isinstance(layer, Dense)`"
        )


def _compile_like(model: keras.Model, result: keras.Model) -> None:
    """Compile `result` with the loss and metrics of `model`, and a new optimizer of its kind."""
    arguments = compile_arguments(model)
    if optimizer := model.optimizer:
        arguments["optimizer"] = type(optimizer).from_config(optimizer.get_config())
    keras.Model.compile(result, **arguments)
    if optimizer:  # Keras builds it on loading, and then expects its variables in the file.
        result.optimizer.build(result.trainable_variables)


def _has_kernel(layer: keras.Layer) -> bool:
    if isinstance(layer, BlockSparseLayer | keras.layers.Embedding):
        return False
    is_known = any(isinstance(layer, kind.replaces) for kind in _KINDS)
    return is_known or bool(_matrices(layer))


def _is_pruned(layer: keras.Layer) -> bool:
    return any(np.mean(weight.numpy() == 0) > _PRUNED_SHARE for weight in _matrices(layer))


def _matrices(layer: keras.Layer) -> list[keras.Variable]:
    """Return the layer's weights that have two or more axes, without its bias."""
    return [
        weight
        for weight in own_weights(layer)
        if sum(size > 1 for size in weight.shape) > 1 and weight.name != "bias"
    ]
