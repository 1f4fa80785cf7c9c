"""Process-wide settings for the programs that we own: the command, and the worker of a job."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from pruner.workflows.banner import hide_onednn_banner


def set_tensorflow_defaults() -> None:
    """Set the variables that TensorFlow reads on import, unless the user has set them."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Else it takes all GPU memory.
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
        hide_onednn_banner()


@contextmanager
def infrequent_garbage_collection() -> Iterator[None]:
    """Collect garbage less often. Importing TensorFlow makes a million objects to scan."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
