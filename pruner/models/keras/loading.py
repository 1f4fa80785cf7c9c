"""Loads a saved Keras model without running any code from its file."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import h5py
import keras

from pruner._internals import own_weights
from pruner.errors import PrunerError
from pruner.formats.keras.saved_config import hdf5_model_config, keras_version
from pruner.formats.protocol import Checkpoint
from pruner.models.errors import cause_of
from pruner.models.keras.keras2 import upgraded
from pruner.models.keras.weights import model_weights

_UNKNOWN_CLASS = re.compile(r"(?:Unknown \w+[\w ]*:|Could not locate \w+) '([^']+)'")
# An op, as in `x + y` or `x[:, 0]`, is stored like a layer that has no settings but its name.
_STORED_OP = re.compile(r'"class_name": "(\w+)", "config": {"name": "[^"]*"}, "name"')
_KERAS_2_OPS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


def load_safely(path: Path, instead: str) -> keras.Model:
    """Load a `.keras` file, a Keras folder or a whole `.h5` model in Keras's safe mode.

    If that fails, the error gives the cause. Where it helps to load the model by hand, the error
    suggests that, and then making the call `instead`.
    """
    try:
        if h5py.is_hdf5(path):
            return _load_hdf5(path)
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except PrunerError:
        raise
    except Exception as error:  # A damaged archive can fail in any of the loader's libraries.
        raise PrunerError(_why_not_loaded(path, error, instead)) from error


def names_in_file(model: keras.Model, path: Path, checkpoint: Checkpoint) -> dict[str, str]:
    """For a model from an HDF5 file, map each weight's name in memory to its name in the file.

    The names can differ, because Keras loads such a file by position and names sublayers anew.
    """
    if not h5py.is_hdf5(path):
        return {}
    names = {id(weight.variable): weight.info.name for weight in model_weights(model)}
    in_order = [v for x in model.layers for v in x.trainable_weights + x.non_trainable_weights]
    pairs = zip(in_order + own_weights(model), checkpoint.tensors, strict=False)
    # A layer that two nested models share is stored twice. The first name is the weight's.
    return {names[id(v)]: info.name for v, info in reversed(list(pairs)) if id(v) in names}


def _load_hdf5(path: Path) -> keras.Model:
    config = hdf5_model_config(path)
    if config is None:
        raise PrunerError(f"{path} holds only weights, and not the model that they belong to")
    # Keras takes the format from the file's name, and the config only from the file.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, Path(folder, "model.h5"))
        if _is_from_keras_2(path):
            with h5py.File(copy, "r+") as file:
                file.attrs["model_config"] = json.dumps(upgraded(config))
        return keras.saving.load_model(copy, compile=False, safe_mode=True)


def _is_from_keras_2(path: Path) -> bool:
    return path.is_file() and keras_version(path).startswith("2.")


def _why_not_loaded(path: Path, error: BaseException, instead: str) -> str:
    # Keras wraps the first error in others, which quote the whole config.
    while (earlier := error.__cause__ or error.__context__) and "config" in str(error).lower():
        error = earlier
    cause = cause_of(error)
    if "safe_mode" in str(error):
        return (
            f"Keras cannot load {path} in safe mode: {cause.split('. ')[0]}\n"
            f"If you trust the file, load it yourself and call {instead}"
        )
    unknown = _UNKNOWN_CLASS.search(cause)
    if _is_from_keras_2(path) and (unknown is None or unknown[1] in _KERAS_2_OPS):
        cause = f"it has no {unknown[1]} layer" if unknown else cause
        version = keras_version(path)
        return (
            f"{path} was saved by Keras {version}, and Keras 3 cannot load it: {cause}\n"
            "Load it with the tf_keras package and save it as a SavedModel, which can be "
            "calibrated, compared and exported. To shrink it, build the model in Keras 3, call "
            "its load_weights with this file, and then pruner.shrink_model"
        )
    if h5py.is_hdf5(path) and (op := _STORED_OP.search(json.dumps(hdf5_model_config(path)))):
        return (
            f"{path} has the op {op[1]} between its layers, and Keras cannot load that from an .h5 "
            "file. Save the model as .keras instead"
        )
    if unknown:
        return (
            f"{path} uses {unknown[1]}, whose code is not in the file\n"
            f"Load it yourself with custom_objects, and call {instead}"
        )
    return f"Keras cannot load {path}: {cause}"
