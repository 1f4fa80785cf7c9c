"""Recognises the format of a checkpoint, and opens it."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from pathlib import Path

from pruner.errors import PrunerError, refusing
from pruner.formats.protocol import Checkpoint
from pruner.formats.tensorflow.prefixes import check_not_v1, prefix_of
from pruner.recipes.paths import user_path

HUB_SCHEME = "hf://"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".joblib", ".pickle", ".pkl", ".pt", ".pth")
_SAFETENSORS_INDEX = ".safetensors*.index*.json"


def _file_ending_in(*endings: str) -> Callable[[Path], bool]:
    return lambda path: (
        path.is_file() and any(fnmatch(path.name.lower(), f"*{ending}") for ending in endings)
    )


def _folder_with(*patterns: str) -> Callable[[Path], bool]:
    return lambda path: any(any(path.glob(pattern)) for pattern in patterns)


def _is_checkpoint_prefix(path: Path) -> bool:
    """Return whether `path` is the prefix of a TensorFlow checkpoint, or one of its files."""
    return Path(f"{prefix_of(path)}.index").is_file()


# The first match wins. Each opener takes the path, and is imported only when chosen.
_FORMATS: tuple[tuple[Callable[[Path], bool], str], ...] = (
    (_file_ending_in(".safetensors"), "safetensors.sharded:SafetensorsFile"),
    (_file_ending_in(_SAFETENSORS_INDEX), "safetensors.index:ShardedSafetensors"),
    (_file_ending_in(".npz"), "npz:NpzFile"),
    (_file_ending_in(".keras"), "keras.whole_model:open_keras_file"),
    (_file_ending_in(".h5", ".hdf5"), "keras.weights_files:KerasHdf5"),
    (_file_ending_in(".weights.json"), "keras.weights_files:ShardedKerasHdf5"),
    (_file_ending_in("saved_model.pb"), "tensorflow.checkpoint:SavedModelFolder"),
    (_is_checkpoint_prefix, "tensorflow.checkpoint:CheckpointPrefix"),
    (
        _folder_with("*.safetensors", f"*{_SAFETENSORS_INDEX}"),
        "safetensors.model_folder:ModelFolder",
    ),
    (_folder_with("model.weights.h5", "model.weights.json"), "keras.whole_model:KerasFolder"),
    (_folder_with("saved_model.pb", "saved_model.pbtxt"), "tensorflow.checkpoint:SavedModelFolder"),
    (_folder_with("*.index"), "tensorflow.checkpoint:CheckpointFolder"),
)


@contextmanager
def open_checkpoint(source: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    """Open a file, a folder, a checkpoint prefix or `hf://org/name`, reading no weights."""
    path = locate(source)
    with refusing(f"{path} cannot be read", OSError):
        checkpoint = pkgutil.resolve_name(f"{__name__}.{_opener_name(path)}")(path)
    with closing(checkpoint):
        yield checkpoint


def locate(source: str | os.PathLike[str]) -> Path:
    """Return the local path of a source, downloading it if it is on the Hugging Face Hub."""
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        from pruner.formats.safetensors.hub import download

        return download(source)
    return user_path(source)


def _opener_name(path: Path) -> str:
    for matches, name in _FORMATS:
        if matches(path):
            return name
    check_not_v1(path)
    if not path.exists():
        raise PrunerError(f"{path} does not exist")
    is_pickle = _file_ending_in(*PICKLE_SUFFIXES)
    holds_pickles = _folder_with(*(f"*{end}" for end in PICKLE_SUFFIXES))
    if is_pickle(path) or holds_pickles(path):
        raise PrunerError(
            f"{path} is pickle-based, and reading a pickle can run any code. If you trust it, "
            "convert it to safetensors first: safetensors.torch.save_file("
            "torch.load(path, weights_only=True), 'model.safetensors')"
        )
    if _folder_with("*/*.safetensors")(path):  # The weights lie in subfolders.
        return "safetensors.model_folder:ModelFolder"
    raise PrunerError(
        f"{path} is not a known kind of checkpoint: safetensors (a file, an index or a model "
        "folder), .npz, .keras, .weights.h5, .weights.json, .h5, a TensorFlow checkpoint or a "
        "SavedModel"
    )
