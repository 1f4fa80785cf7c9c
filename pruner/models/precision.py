"""Process-wide settings for running models: exact float32 products, and one thread at a time."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import tensorflow as tf

PROCESS_SETTINGS = RLock()
"""Held while a library's process-wide setting is changed, so that threads take turns."""


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn TensorFloat-32 off, and then restore the caller's settings.

    With it, a GPU rounds the operands of float32 products to 10 bits.
    """
    with PROCESS_SETTINGS, _exact_torch_convolutions():
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


@contextmanager
def _exact_torch_convolutions() -> Iterator[None]:
    """torch uses TensorFloat-32 by default only in cuDNN, for convolutions and recurrent layers."""
    torch = sys.modules.get("torch")  # It is loaded if a model runs on it.
    if torch is None:
        yield
        return
    cudnn = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # `allow_tf32` sets both, and torch's exporter fails if it disagrees with them.
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = "tf32" in before
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before
