"""The options and the computation of each tensor route, independent of HTTP."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import tensorflow as tf
from pydantic import AfterValidator, BeforeValidator, Field

from pruner import ops
from pruner.masks import threshold_of
from pruner.masks.arrays import on_host
from pruner.masks.compute import mask_weights
from pruner.ops.windows import patches_shape, read_windows
from pruner.recipes.options import Integer, MaskOptions
from pruner.recipes.validation import StrictModel, one_of

Shape = Sequence[int]


def _as_list(value: Any) -> Any:
    """Return `value` as a list. A query string gives sizes as `reps=2` or `reps=2,3`."""
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, list) else [value]


Integers = Annotated[
    tuple[Annotated[Integer, Field(ge=-(2**63), lt=2**63)], ...],
    Field(max_length=32),
    BeforeValidator(_as_list, json_schema_input_type=list[int] | int),
]
WindowSizes = Annotated[Integers, AfterValidator(lambda s: s * 3 if len(s) == 1 else s)]


def _upper_case(value: Any) -> Any:
    return value.strip().upper() if isinstance(value, str) else value


class OperationResult(NamedTuple):
    tensor: tf.Tensor
    scalars: Mapping[str, float | None] = {}


class Operation(StrictModel):
    """The options of a route. A subclass's docstring describes the route in OpenAPI."""

    path: ClassVar[str]
    example: ClassVar[dict[str, Any]]
    input_name: ClassVar[str] = "input"
    output_name: ClassVar[str] = "output"
    scalars: ClassVar[dict[str, str]] = {}
    """The name and meaning of each number that the reply holds beside the tensor."""

    def result_shape(self, shape: Shape) -> Shape:
        """Return the result's shape without computing it. `run` refuses invalid options."""
        raise NotImplementedError

    def result_itemsize(self, itemsize: int) -> int:
        return itemsize

    def run(self, x: tf.Tensor) -> OperationResult:
        raise NotImplementedError


class Masks(MaskOptions, Operation):
    """Compute the mask of a weight, true where it is kept."""

    path = "/masks"
    input_name = "weights"
    output_name = "mask"
    scalars: ClassVar = {
        "threshold": "The lowest score that is kept, if any is.",
        "sparsity": "The share of weights that is removed.",
    }
    example: ClassVar = {"weights": [[1, 2, 8, 9], [2, 1, 9, 8]], "sparsity": 0.5, "block": [2, 2]}

    def result_shape(self, shape: Shape) -> Shape:
        return shape

    def result_itemsize(self, itemsize: int) -> int:
        return 1

    def run(self, x: tf.Tensor) -> OperationResult:
        grid, scores, kept, mask = mask_weights(x, self)
        removed = grid.weights - grid.weights_in(on_host(kept))
        threshold = threshold_of(scores, kept)
        return OperationResult(mask, {"threshold": threshold, "sparsity": removed / grid.weights})


class _Windowed(Operation):
    ksizes: WindowSizes
    """The window: one size, three, or five with 1 at both ends."""
    strides: WindowSizes
    """The step between windows, in the same form."""
    padding: Annotated[Literal["VALID", "SAME"], BeforeValidator(_upper_case)]
    """SAME puts zeros around the volume."""
    rates: WindowSizes = (1, 1, 1)
    """The dilation, in the same form as ksizes."""

    @property
    def window(self) -> tuple[Shape, Shape, str, Shape]:
        return self.ksizes, self.strides, self.padding, self.rates


class Patches(_Windowed):
    """Extract the patches of a [batch, planes, rows, columns, channels] volume."""

    path = "/patches"
    output_name = "patches"
    example: ClassVar = {
        "input": [[[[[1], [2], [3]]]]],
        "ksizes": [1, 1, 2],
        "strides": 1,
        "padding": "VALID",
    }

    def result_shape(self, shape: Shape) -> Shape:
        op = "extract_volume_patches"
        return [size or 0 for size in patches_shape(op, shape, read_windows(op, *self.window))]

    def run(self, x: tf.Tensor) -> OperationResult:
        return OperationResult(ops.extract_volume_patches(x, *self.window))


class Fold(_Windowed):
    """Put patches back into a volume."""

    path = "/fold"
    input_name = "patches"
    example: ClassVar = {
        "patches": [[[[[1, 2], [2, 3]]]]],
        "output_shape": [1, 1, 1, 3, 1],
        "ksizes": [1, 1, 2],
        "strides": 1,
        "padding": "VALID",
        "reduce": "mean",
    }

    output_shape: Integers
    """The volume's [batch, planes, rows, columns, channels]."""
    reduce: Annotated[Literal["sum", "mean"], one_of("sum", "mean")] = "sum"
    """How overlapping patches combine."""

    def result_shape(self, shape: Shape) -> Shape:
        return self.output_shape

    def run(self, x: tf.Tensor) -> OperationResult:
        return OperationResult(
            ops.fold_volume_patches(x, self.output_shape, *self.window, self.reduce)
        )


class TileTensor(Operation):
    """Repeat the whole tensor along each axis."""

    path = "/tile"
    example: ClassVar = {"input": [[1, 2]], "reps": [2, 2]}

    reps: Integers
    """A count for each axis."""

    def result_shape(self, shape: Shape) -> Shape:
        return _scaled_shape(shape, self.reps)

    def run(self, x: tf.Tensor) -> OperationResult:
        return OperationResult(ops.tile(x, self.reps))


class ExpandTensor(Operation):
    """Turn each element into a block of copies."""

    path = "/expand-tensor"
    example: ClassVar = {"input": [[1, 2]], "block_dims": [2, 2]}

    block_dims: Integers
    """The block's size along each axis."""

    def result_shape(self, shape: Shape) -> Shape:
        return _scaled_shape(shape, self.block_dims)

    def run(self, x: tf.Tensor) -> OperationResult:
        return OperationResult(ops.expand_tensor(x, self.block_dims))


class ExpandSize(Operation):
    """Grow axes of size 1."""

    path = "/expand-size"
    example: ClassVar = {"input": [[1], [2]], "sizes": [-1, 3]}

    sizes: Integers
    """A size for each axis; -1 leaves it alone."""

    def result_shape(self, shape: Shape) -> Shape:
        return list(map(max, shape, self.sizes))

    def run(self, x: tf.Tensor) -> OperationResult:
        return OperationResult(ops.expand_size(x, self.sizes))


def _scaled_shape(shape: Shape, factors: Shape) -> Shape:
    return [size * factor for size, factor in zip(shape, factors, strict=False)]


OPERATIONS = (Masks, Patches, Fold, TileTensor, ExpandTensor, ExpandSize)
