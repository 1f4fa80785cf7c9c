"""Shortens the errors that Keras and TensorFlow raise while they run a user's model."""

import re

import tensorflow as tf


def cause_of(error: BaseException) -> str:
    """Return the one line of a long Keras or TensorFlow error message that names the cause."""
    message = getattr(error, "message", str(error))
    if bold := re.findall(r"\x1b\[1m([^\x1b]*)\x1b\[0m", message):
        message = bold[-1]
    lines = message.split("\t [[")[0].strip().splitlines() or [type(error).__name__]
    return str(lines[-1] if isinstance(error, tf.errors.OpError) else lines[0])
