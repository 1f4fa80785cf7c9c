"""What the block-sparse layers share: their weights, their product and their stored config."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import tensorflow as tf
from keras.dtype_policies import DTypePolicyMap
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.inference.block_sparse import product_by_columns, product_by_tokens
from pruner.inference.block_sparse.groups import group_columns
from pruner.packing.blocks import find_tiling
from pruner.recipes.options import MaskDefaults
from pruner.weights.layout import Grid

FORMAT_VERSION = 1

_ELEMENTWISE_ACTIVATIONS = [
    keras.activations.get(name)
    for name in ("linear", "relu", "relu6", "gelu", "silu", "hard_silu", "tanh", "sigmoid", "elu")
]


class BlockSparseLayer(keras.Layer):
    """Multiplies by an `[inputs, units]` matrix, of which it stores only the kept blocks.

    A subclass stands in for one kind of Keras layer, and has that layer's main attributes, since
    the code of a custom layer may read them. Make one with `from_dense`; the constructor takes
    the stored config.

    Args:
        units: The number of the matrix's outputs.
        block: The `[height, width]` of a block, in inputs and outputs.
        groups: For each group of columns of blocks, `[columns, blocks in each]`.
    """

    replaces: ClassVar[tuple[type, ...]]
    """The Keras classes that this one stands in for."""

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
        self._groups = tuple((columns, blocks_each) for columns, blocks_each in groups)

    @classmethod
    def from_dense(cls, dense: keras.Layer, block: tuple[int, int] | None = None) -> Self:
        """Copy a pruned layer. `block` is `(inputs, outputs)`; by default the zeros show it."""
        if reason := cls.why_not(dense):
            names = " or ".join(kind.__name__ for kind in cls.replaces)
            raise PrunerError(f"expected a built, unquantized {names}, got {dense!r}: {reason}")
        matrix = cls.matrix_of(dense)
        if block is None:
            block_shape = find_tiling(matrix)[0].block
        else:
            block = MaskDefaults.checked({"block": block}, context="from_dense").block
            block_shape = Grid.over(matrix.shape, "io", block).block[1:]
        grouped = group_columns(matrix, block_shape)
        policy = dense.dtype_policy
        layer = cls(
            units=matrix.shape[1],
            block=block_shape,
            groups=[rows.shape for rows in grouped.rows],
            activation=dense.activation,
            use_bias=dense.bias is not None,
            name=dense.name,
            dtype=policy[dense.path] if isinstance(policy, DTypePolicyMap) else policy,
            trainable=dense.trainable,
            activity_regularizer=dense.activity_regularizer,
            **cls._arguments_from(dense),
        )
        layer.supports_masking = dense.supports_masking
        layer.build(tuple(dense.get_build_config()["input_shape"]))
        bias = [] if dense.bias is None else [dense.bias]
        layer.assign([*grouped.blocks, *grouped.rows, grouped.order, *bias])
        return layer

    def assign(self, values: Sequence[Any]) -> None:
        """Set each group's blocks, each group's rows, the order of the columns and any bias."""
        bias = [] if self.bias is None else [self.bias]
        variables = [*self._kernels, *self._rows, self._order, *bias]
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    @classmethod
    def why_not(cls, dense: Any) -> str | None:
        """Return why this class cannot stand in for `dense`, or None if it can."""
        if not isinstance(dense, cls.replaces):
            return f"it is a {type(dense).__name__}"
        layer: Any = dense
        if type(layer) not in cls.replaces:
            return f"{type(layer).__name__} is a subclass, which may compute something else"
        if not layer.built:
            return "it is not built"
        return "it is quantized" if layer.quantization_mode else None

    @classmethod
    def matrix_of(cls, dense: keras.Layer) -> NDArray[Any]:
        """Return the kernel of `dense` as `[inputs, outputs]`."""
        kernel: NDArray[Any] = keras.ops.convert_to_numpy(dense.kernel)
        return kernel.reshape(-1, kernel.shape[-1])

    @classmethod
    def _arguments_from(cls, dense: keras.Layer) -> dict[str, Any]:
        """Return the arguments that a subclass adds to the constructor, read from `dense`."""
        return {}

    def _add_weights(self, inputs: int, bias_shape: Sequence[int]) -> None:
        if self.built:  # A custom layer may build its sublayers without asking whether they are.
            return

        def add(name: str, shape: Sequence[int], **options: Any) -> Any:
            return self.add_weight(name=name, shape=tuple(shape), initializer="zeros", **options)

        height, width = self.block
        index = {"dtype": "int64", "trainable": False}  # An int32 variable cannot lie on a GPU.
        self._inputs = inputs
        self._kernels = [
            add(f"blocks_{group}", (columns, width, blocks_each * height))
            for group, (columns, blocks_each) in enumerate(self._groups)
        ]
        self._rows = [
            add(f"rows_{group}", size, **index) for group, size in enumerate(self._groups)
        ]
        self._order = add("order", (math.ceil(self.units / width),), **index)
        self.bias = add("bias", bias_shape) if self.use_bias else None

    def _product(self, x: tf.Tensor, add_bias: bool = False, activate: bool = False) -> tf.Tensor:
        """Take any shape whose last axes hold the inputs, and return `[tokens, units]`."""
        x = tf.reshape(tf.cast(x, self.compute_dtype), [-1, self._inputs])
        groups = [
            (tf.cast(tf.convert_to_tensor(blocks), x.dtype), tf.convert_to_tensor(rows))
            for blocks, rows in zip(self._kernels, self._rows, strict=True)
        ]
        bias = tf.cast(tf.convert_to_tensor(self.bias), x.dtype) if add_bias else None

        def finish(y: tf.Tensor, axis: int) -> tf.Tensor:
            if self.units % self.block[1]:
                y = y[:, : self.units] if axis else y[: self.units]
            if add_bias:
                y += tf.reshape(bias, [1, -1] if axis else [-1, 1])
            return self.activation(y) if activate else y

        height = self.block[0]
        way = product_by_tokens if product_by_tokens.suits(groups, height) else product_by_columns
        return way.multiply(x, groups, tf.convert_to_tensor(self._order), height, finish)

    def _apply(self, x: tf.Tensor, output_shape: Sequence[Any]) -> tf.Tensor:
        """Return `activation(x @ matrix + bias)` in `output_shape`, with a bias for each unit."""
        is_elementwise = self.activation in _ELEMENTWISE_ACTIVATIONS
        y = tf.reshape(self._product(x, self.use_bias, is_elementwise), output_shape)
        return y if is_elementwise else self.activation(y)

    def _matrix(self) -> tf.Tensor:
        """Put the `[inputs, units]` matrix together again, zeros included."""
        height, width = self.block
        row_count = math.ceil(self._inputs / height)
        columns = []
        for blocks, rows in zip(self._kernels, self._rows, strict=True):
            placed = tf.one_hot(rows, row_count, dtype=tf.convert_to_tensor(blocks).dtype)
            by_block = tf.reshape(blocks, [rows.shape[0], width, rows.shape[1], height])
            columns.append(tf.einsum("cwbh,cbr->cwrh", by_block, placed))
        matrix = tf.reshape(tf.gather(tf.concat(columns, 0), self._order), [-1, row_count * height])
        return tf.transpose(matrix[: self.units, : self._inputs])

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
        return cls(**without_version(config, cls.__name__))


def without_version(config: dict[str, Any], class_name: str) -> dict[str, Any]:
    """Check a stored config's `format_version`, and return its other entries."""
    if (version := config.get("format_version")) != FORMAT_VERSION:
        raise PrunerError(
            f"this {class_name} has format version {version!r}, and this pruner reads "
            f"version {FORMAT_VERSION}; upgrade pruner"
        )
    return {key: value for key, value in config.items() if key != "format_version"}
