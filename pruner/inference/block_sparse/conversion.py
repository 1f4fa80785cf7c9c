"""Replaces a model's Dense layers with `BlockSparseDense` where that is faster."""

import warnings

import keras

from pruner.errors import PrunerError, PruningWarning
from pruner.inference.block_sparse.layer import BlockSparseDense, is_plain_dense
from pruner.packing.blocks import find_tiling

# From benchmarks/inference_layer.py. Each gathered input serves one block's outputs, so narrow
# blocks spend their saving on copies; small layers spend it on running more ops.
NARROWEST_BLOCK = 16
LOWEST_SPARSITY_BY_WEIGHTS = {1024 * 1024: 0.88, 4096 * 2048: 0.8}


def to_block_sparse(model: keras.Model) -> keras.Model:
    """Return a model with the same outputs, whose large block-sparse Dense layers run faster.

    `model` is not changed. The two share the layers that were not replaced.
    """
    if not (isinstance(model, keras.Sequential | keras.Function) and model.built):
        raise PrunerError(
            f"expected a built Sequential or functional model, got {model!r}; in a subclassed "
            "model, replace each layer with BlockSparseDense.from_dense(layer)"
        )
    converted = []

    def convert(layer: keras.Layer) -> keras.Layer:
        if not (is_plain_dense(layer) and (block := _block_that_pays(layer))):
            return layer
        converted.append(layer)
        return BlockSparseDense.from_dense(layer, block)

    result = keras.models.clone_model(model, clone_function=convert, recursive=True)
    if not converted:
        warnings.warn(
            "no layer was converted: that pays for a Dense layer of 1024×1024 weights or more, "
            "pruned with, for example, `sparsity: 0.9` and `block: [32, 32]`",
            PruningWarning,
            stacklevel=2,
        )
    return result


def _block_that_pays(dense: keras.layers.Dense) -> tuple[int, int] | None:
    kernel = keras.ops.convert_to_numpy(dense.kernel)
    enough = [share for size, share in LOWEST_SPARSITY_BY_WEIGHTS.items() if kernel.size >= size]
    if not enough:
        return None
    tiling, kept = find_tiling(kernel)
    height, width = tiling.block
    pays = width >= NARROWEST_BLOCK and round(1 - kept / kernel.size, 2) >= min(enough)
    return (height, width) if pays else None
