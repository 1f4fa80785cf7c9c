"""Loads a saved Keras model without running any code from its file."""

from pathlib import Path

import keras

from pruner.errors import PrunerError
from pruner.models.errors import cause_of


def load_safely(path: Path, instead: str) -> keras.Model:
    """Load a model in Keras's safe mode.

    If that fails, the error suggests loading it by hand and making the call `instead`.
    """
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # A damaged archive can fail in any of the loader's libraries.
        raise PrunerError(
            f"Keras cannot load {path} in safe mode: {cause_of(error)}\n"
            f"If you trust the file, load it yourself and call {instead}"
        ) from error
