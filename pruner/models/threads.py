"""How many CPU threads TensorFlow computes with."""

import os

import tensorflow as tf


def tensorflow_threads() -> int | None:
    """Return the size of TensorFlow's intra-op thread pool, or None if it runs on a GPU."""
    if tf.config.get_visible_devices("GPU"):
        return None
    configured: int = tf.config.threading.get_intra_op_parallelism_threads()
    return configured or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0) or usable_cores()


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
