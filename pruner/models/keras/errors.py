"""Turns the failures of Keras, as it loads or runs a user's model, into short messages."""

import re
from pathlib import Path

import keras
import tensorflow as tf

from pruner.errors import PrunerError


def load_safely(path: Path, instead: str) -> keras.Model:
    """`instead` is the call to suggest for a model that the user has loaded."""
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # A damaged archive can fail in any of the loader's libraries.
        raise PrunerError(
            f"Keras cannot load {path} in safe mode: {cause_of(error)}\n"
            f"If you trust the file, load it yourself and call {instead}"
        ) from error


def cause_of(error: Exception) -> str:
    """The sentence that matters in the long messages of Keras and TensorFlow."""
    message = getattr(error, "message", str(error))
    if bold := re.findall(r"\x1b\[1m([^\x1b]*)\x1b\[0m", message):
        message = bold[-1]
    lines = message.split("\t [[")[0].strip().splitlines() or [type(error).__name__]
    return str(lines[-1] if isinstance(error, tf.errors.OpError) else lines[0])
