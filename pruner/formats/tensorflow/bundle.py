"""Reads and writes TensorFlow's tensor bundle: `PREFIX.index` and `PREFIX.data-00000-of-00001`."""

import glob
import math
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats.protocol import Replace
from pruner.formats.stamps import take_stamps, unchanged

SHARD_BYTES = 64 << 20
"""TensorFlow writes a shard in one call, so this much is held at once, or one larger tensor."""


class Bundle:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        shards = sorted(map(Path, glob.glob(f"{glob.escape(prefix)}.data-*-of-*")))  # noqa: PTH207
        self.files = [Path(f"{prefix}.index"), *shards]
        self._stamps = take_stamps(self.files)
        with self._reading():
            reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            shapes = reader.get_variable_to_shape_map()
            self.dtypes: dict[str, tf.DType] = reader.get_variable_to_dtype_map()
        self.shapes: dict[str, tuple[int, ...]] = {k: tuple(shapes[k]) for k in sorted(shapes)}
        promised, stored = sum(map(self._size, shapes)), sum(s.stat().st_size for s in shards)
        if stored < promised:
            raise PrunerError(
                f"{prefix} is truncated or lacks a shard: its index lists {promised:,} bytes, "
                f"and its data files hold {stored:,}"
            )

    def read(self, key: str) -> NDArray[Any]:
        return np.asarray(self._restore(key).numpy(), self.dtypes[key].as_numpy_dtype)

    def write_copy(self, prefix: str, keys: Collection[str], replace: Replace) -> None:
        """Write every tensor anew: each has a checksum in the index, so none can be patched."""
        try:
            with (
                unchanged(self._stamps),
                tempfile.TemporaryDirectory(dir=Path(f"{prefix}.index").parent) as folder,
                tf.device("CPU"),
            ):
                parts = []
                for number, shard in enumerate(self._shards()):
                    parts.append(f"{folder}/{number}")
                    tf.raw_ops.SaveV2(
                        prefix=parts[-1],
                        tensor_names=shard,
                        shape_and_slices=[""] * len(shard),
                        tensors=[
                            tf.constant(replace(key)) if key in keys else self._restore(key)
                            for key in shard
                        ],
                    )
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
                )
        except tf.errors.OpError as error:
            raise OSError(error.message) from error

    def _restore(self, key: str) -> tf.Tensor:
        # Unlike the reader's `get_tensor`, the op can read the state of a dataset iterator.
        with self._reading(), tf.device("CPU"):
            return tf.raw_ops.RestoreV2(
                prefix=self.prefix,
                tensor_names=[key],
                shape_and_slices=[""],
                dtypes=[self.dtypes[key]],
            )[0]

    def _shards(self) -> Iterator[list[str]]:
        shard: list[str] = []
        size = 0
        for key in self.shapes:
            if shard and size + self._size(key) > SHARD_BYTES:
                yield shard
                shard, size = [], 0
            shard.append(key)
            size += self._size(key)
        yield shard

    def _size(self, key: str) -> int:
        """Return a tensor's size in bytes, or a lower bound if its elements vary in length."""
        dtype = self.dtypes[key]
        return math.prod(self.shapes[key]) * (int(dtype.size) if dtype.is_numeric else 1)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, TypeError, UnicodeError) as error:
            reason = error.message if isinstance(error, tf.errors.OpError) else error
            raise PrunerError(f"{self.prefix} is truncated or damaged: {reason}") from error
