"""Converts tensors between torch and NumPy or TensorFlow, without a copy on a CPU."""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf
import torch
from numpy.typing import NDArray

from pruner.errors import PruningWarning
from pruner.masks.arrays import as_tensor, on_host
from pruner.models.transformers.library import without_library_warnings

_CUDNN_BUILD = re.compile(r"nvidia.cudnn.cu\d+")


@cache
def device() -> torch.device:
    """Return the device that models run on. On a GPU, ask TensorFlow to leave torch room."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    _warn_of_two_cudnn_builds()
    with suppress(RuntimeError):  # It is too late once TensorFlow has taken the whole GPU.
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    return torch.device("cuda")


def _warn_of_two_cudnn_builds() -> None:
    """TensorFlow's build for CUDA 12 and torch's for CUDA 13 install files of the same names."""
    builds = sorted({*filter(_CUDNN_BUILD.fullmatch, (d.name for d in metadata.distributions()))})
    if len(builds) > 1:
        warnings.warn(
            f"{' and '.join(builds)} are both installed, and one has overwritten the other. If a "
            "convolution fails on the GPU, install the `hf` extra without the `cuda` extra, or "
            "with a build of torch for CUDA 12",
            PruningWarning,
            stacklevel=1,
        )


def to_torch(values: NDArray[Any] | tf.Tensor) -> torch.Tensor:
    """Return a host tensor, in float32 if it holds floats. The caller must not write to it."""
    array = values if isinstance(values, np.ndarray) else on_host(values)
    if array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16:
        array = array.astype(np.float32, copy=False)
    with without_library_warnings():  # torch has no read-only tensors, and says so.
        return torch.from_numpy(np.asarray(array, order="C"))


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    array: NDArray[Any] = tensor.contiguous().numpy(force=True)
    return array


def to_tensorflow(tensor: torch.Tensor) -> tf.Tensor:
    return as_tensor(to_numpy(tensor))


def tensors_in(nest: Any, kind: type = torch.Tensor) -> Iterator[Any]:
    """Yield each instance of `kind` in nested tuples, lists and dicts."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, tuple | list | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from tensors_in(item, kind)


def map_tensors(function: Callable[[Any], Any], nest: Any, kind: type = torch.Tensor) -> Any:
    """Apply `function` to each `kind` in a module's result, in the order of `tensors_in`."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, dict):
        result = copy.copy(nest)
        for key, item in nest.items():
            result[key] = map_tensors(function, item, kind)
        return result
    if isinstance(nest, tuple | list) and not isinstance(nest, torch.Size):
        return getattr(nest, "_make", type(nest))(
            [map_tensors(function, item, kind) for item in nest]
        )
    return nest
