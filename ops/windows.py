"""Where sliding windows lie in a volume. All of it follows from shapes, with no tensor made."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from pruner.ops._arguments import check_indexable, integers
from pruner.ops.shapes import Size, StaticShape

Sizes: TypeAlias = int | Sequence[int]

# So that a product of two settings, such as a dilated window's span, fits an int64.
_LARGEST_SETTING = 2**31 - 1


class Window(NamedTuple):
    """A window that slides along one axis."""

    size: int
    stride: int
    rate: int
    padded: bool
    centred: bool

    @property
    def span(self) -> int:
        return (self.size - 1) * self.rate + 1

    @property
    def edge_to_edge(self) -> bool:
        """Whether each window starts just where the last one ended, with no holes."""
        return self.stride == self.size == self.span

    def count(self, length: Size) -> Size:
        """How many places the window takes on an axis of this length."""
        starts = length if self.padded else _at_least_zero(length - self.span + 1)
        return (starts + self.stride - 1) // self.stride

    def overhang(self, length: Size) -> Size:
        """The padding at both ends together; the start gets half of it, rounded down."""
        if not self.padded:
            return 0
        return _at_least_zero(self._reach(length) - length)

    def start(self, length: Size) -> Size:
        """Where the first window begins, which is before 0 if it begins in the padding."""
        unreached = _at_least_zero(length - self._reach(length)) if self.centred else 0
        return unreached // 2 - self.overhang(length) // 2

    def _reach(self, length: Size) -> Size:
        return (self.count(length) - 1) * self.stride + self.span


Windows: TypeAlias = tuple[Window, ...]


def read_windows(op: str, ksizes: Sizes, strides: Sizes, padding: str, rates: Sizes) -> Windows:
    """The window along planes, rows and columns."""
    if padding not in ("SAME", "VALID"):
        raise ValueError(f"{op}: padding must be 'SAME' or 'VALID', got {padding!r}")
    settings = {"ksizes": ksizes, "strides": strides, "rates": rates}
    ksizes, strides, rates = (_three_sizes(op, *setting) for setting in settings.items())
    padded = padding == "SAME"
    # Where SAME windows fall short of an axis, TensorFlow's volume patches centre them. Its
    # dilated ops, the image patches and the convolutions, start them at 0.
    centred = padded and rates == (1, 1, 1)
    per_axis = zip(ksizes, strides, rates, strict=True)
    return tuple(Window(size, stride, rate, padded, centred) for size, stride, rate in per_axis)


def patches_shape(op: str, volume: StaticShape, windows: Windows) -> list[int | None]:
    """The shape of a volume's patches, with None where a size is unknown."""
    if len(volume) != 5:
        raise ValueError(
            f"{op}: a volume has the 5 axes [batch, planes, rows, columns, channels], "
            f"got shape {list(volume)}"
        )
    batch, *lengths, channels = volume
    counts = [length and w.count(length) for w, length in zip(windows, lengths, strict=True)]
    ksizes = [window.size for window in windows]
    if any(length and not count for length, count in zip(lengths, counts, strict=True)):
        raise ValueError(
            f"{op}: ksizes {ksizes} span {[window.span for window in windows]} voxels, which do "
            f"not fit in shape {list(volume)}; use a smaller window, or padding 'SAME'"
        )
    cause = f"ksizes {ksizes} on shape {list(volume)}"
    check_indexable(op, cause, [batch, *counts, *ksizes, channels])
    return [batch, *counts, channels and channels * patch_voxels(windows)]


def patches_sizes(volume: Sequence[Size], windows: Windows) -> list[Size]:
    """As `patches_shape`, but unchecked, and with a tensor where a size is unknown."""
    batch, *lengths, channels = volume
    counts = [window.count(length) for window, length in zip(windows, lengths, strict=True)]
    return [batch, *counts, channels * patch_voxels(windows)]


def patch_voxels(windows: Windows) -> int:
    return math.prod(window.size for window in windows)


def _three_sizes(op: str, name: str, value: Any) -> tuple[int, ...]:
    given = integers(op, name, [value] * 3 if isinstance(value, numbers.Number) else value)
    sizes = given[1:4] if len(given) == 5 and given[0] == given[4] == 1 else given
    if len(sizes) != 3:
        raise ValueError(
            f"{op}: {name} must be one size, three, or five with 1 at both ends, got {list(given)}"
        )
    if not all(1 <= size <= _LARGEST_SETTING for size in sizes):
        raise ValueError(f"{op}: {name} must be from 1 to {_LARGEST_SETTING}, got {value!r}")
    return sizes


def _at_least_zero(size: Size) -> Size:
    # Plain arithmetic serves ints and tensors alike.
    return (size + abs(size)) // 2
