"""A Dense layer that stores and multiplies only the kept blocks of its kernel."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.packing.blocks import Tiling, find_tiling
from pruner.recipes.options import MaskDefaults
from pruner.weights.layout import Grid

FORMAT_VERSION = 1

# Gathering copies each input once for every column that reads it. Past this many values the
# copies would leave the cache, so they are made for a few columns at a time.
_MOST_GATHERED = 1 << 19
_COLUMNS_AT_A_TIME = 8


@keras.saving.register_keras_serializable("pruner")
class BlockSparseDense(keras.Layer):
    """`activation(x @ kernel + bias)` for a block-sparse kernel. Make one with `from_dense`.

    A column of blocks is a small dense layer over the inputs that it reads. Columns that keep
    equally many blocks form a group, which is one gather and one batched matrix product. So a
    balanced mask is one group, and an unbalanced one needs no padding.

    The constructor's arguments are the stored config, which only `from_dense` should write.
    """

    def __init__(
        self,
        units: int,
        block: Sequence[int],
        groups: Sequence[Sequence[int]],
        activation: Any = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units, self.block, self.use_bias = units, tuple(block), use_bias
        self.activation = keras.activations.get(activation)
        self.supports_masking = True
        self._groups = tuple((columns, blocks_each) for columns, blocks_each in groups)

    @classmethod
    def from_dense(cls, dense: keras.layers.Dense, block: tuple[int, int] | None = None) -> Self:
        """Copy a pruned Dense layer. `block` is `[inputs, outputs]`; by default it is found."""
        if not is_plain_dense(dense):
            raise PrunerError(
                f"expected a built, unquantized keras.layers.Dense and no subclass, got {dense!r}"
            )
        kernel = keras.ops.convert_to_numpy(dense.kernel)
        if block is None:
            tiling, _ = find_tiling(kernel)
        else:
            block = MaskDefaults.checked({"block": block}, context="from_dense").block
            tiling = Tiling(kernel.shape, Grid.over(kernel.shape, "io", block).block[1:])
        groups, weights = _split(kernel, tiling)
        layer = cls(
            dense.units,
            tiling.block,
            groups,
            dense.activation,
            dense.use_bias,
            name=dense.name,
            dtype=dense.dtype_policy,
            trainable=dense.trainable,
        )
        layer.build((None, len(kernel)))
        for variable in layer.weights:
            variable.assign(dense.bias if variable is layer.bias else weights[variable.name])
        return layer

    def build(self, input_shape: Sequence[Any]) -> None:
        def add(name: str, shape: tuple[int, ...], **options: Any) -> Any:
            return self.add_weight(name=name, shape=shape, initializer="zeros", **options)

        height, width = self.block
        index = {"dtype": "int64", "trainable": False}  # An int32 variable cannot lie on a GPU.
        self._inputs = input_shape[-1]
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: self._inputs})
        self._kernels = [
            add(f"blocks_{group}", (columns, width, blocks_each * height))
            for group, (columns, blocks_each) in enumerate(self._groups)
        ]
        self._rows = [
            add(f"rows_{group}", size, **index) for group, size in enumerate(self._groups)
        ]
        self._order = add("order", (-(-self.units // width),), **index)
        self.bias = add("bias", (self.units,)) if self.use_bias else None

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        height, width = self.block
        flat = tf.reshape(tf.cast(inputs, self.compute_dtype), [-1, self._inputs])
        batch = flat.shape[0] or tf.shape(flat)[0]
        # With the batch on the last axis, what one block reads is contiguous.
        x = tf.transpose(flat)
        if overhang := -self._inputs % height:
            x = tf.pad(x, [[0, overhang], [0, 0]])
        x = tf.reshape(x, [(self._inputs + overhang) // height, height, batch])
        parts = [
            _multiply_group(tf.convert_to_tensor(kernels), tf.convert_to_tensor(rows), x, batch)
            for kernels, rows in zip(self._kernels, self._rows, strict=True)
        ]
        columns = tf.gather(tf.concat(parts, 0), self._order) if parts[1:] else parts[0]
        y = tf.transpose(tf.reshape(columns, [self._order.shape[0] * width, batch])[: self.units])
        y = tf.reshape(y, [*keras.ops.shape(inputs)[:-1], self.units])
        return self.activation(y + self.bias if self.use_bias else y)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "format_version": FORMAT_VERSION,
            "units": self.units,
            "block": list(self.block),
            "groups": [list(group) for group in self._groups],
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        if (version := config.pop("format_version", None)) != FORMAT_VERSION:
            raise PrunerError(
                f"this BlockSparseDense has format version {version!r}, and this pruner reads "
                f"version {FORMAT_VERSION}; upgrade pruner"
            )
        return cls(**config)


def is_plain_dense(layer: object) -> bool:
    """A subclass or a quantized layer computes something other than `x @ kernel + bias`."""
    dense: Any = layer
    return bool(type(dense) is keras.layers.Dense and dense.built and not dense.quantization_mode)


def _split(kernel: NDArray[Any], tiling: Tiling) -> tuple[list[tuple[int, int]], dict[str, Any]]:
    """Return (columns, blocks in each) per group, and the values of the layer's variables."""
    (height, width), (grid_rows, grid_columns) = tiling.block, tiling.grid
    padded = np.pad(kernel, [(0, -len(kernel) % height), (0, -kernel.shape[1] % width)])
    blocks = padded.reshape(grid_rows, height, grid_columns, width).transpose(2, 0, 1, 3)
    kept = tiling.kept_blocks(kernel != 0).T
    counts = kept.sum(axis=1)

    groups, weights = [], {"order": np.argsort(np.argsort(counts, kind="stable"))}
    for group, count in enumerate(np.unique(counts).tolist()):
        columns = np.flatnonzero(counts == count)
        own_rows = np.nonzero(kept[columns])[1].reshape(len(columns), count)
        stacked = blocks[columns[:, None], own_rows].reshape(len(columns), count * height, width)
        groups.append((len(columns), count))
        weights |= {f"blocks_{group}": stacked.transpose(0, 2, 1), f"rows_{group}": own_rows}
    return groups, weights


def _multiply_group(kernels: tf.Tensor, rows: tf.Tensor, x: tf.Tensor, batch: Any) -> tf.Tensor:
    """Multiply `[columns, width, reads]` by each column's `rows` of `[rows, height, batch]`."""
    columns, width, reads = kernels.shape
    if not reads:
        return tf.zeros([columns, width, batch], x.dtype)

    def multiply(part: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        own_kernels, own_rows = part
        gathered = tf.reshape(tf.gather(x, own_rows), [own_rows.shape[0], reads, batch])
        return tf.matmul(own_kernels, gathered)

    def at_once() -> tf.Tensor:
        return multiply((kernels, rows))

    def in_turns() -> tf.Tensor:
        step = max(n for n in range(1, _COLUMNS_AT_A_TIME + 1) if columns % n == 0)
        parts = tuple(tf.reshape(t, [-1, step, *t.shape[1:]]) for t in (kernels, rows))
        products = tf.map_fn(multiply, parts, fn_output_signature=x.dtype, parallel_iterations=2)
        return tf.reshape(products, [columns, width, batch])

    fits = batch <= _MOST_GATHERED // (columns * reads)
    if tf.is_tensor(fits):
        return tf.cond(fits, at_once, in_turns)
    return at_once() if fits else in_turns()
