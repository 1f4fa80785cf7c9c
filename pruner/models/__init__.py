"""Models that can be run, the choice between their kinds, and the samples that they run on."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pruner.errors import RecipeError
from pruner.formats.protocol import Checkpoint

if TYPE_CHECKING:
    from pruner.models.protocol import Model

_WITH_SAMPLES = "prune_model(model, recipe, calibration=samples)"


@dataclass(frozen=True)
class Kind:
    """A kind of checkpoint that holds a whole model, and not just its weights."""

    description: str
    matches: Callable[[Path], bool]
    opener: str
    """The function from the path and its checkpoint to the model, imported only when chosen."""

    def open(self, path: Path, checkpoint: Checkpoint) -> "Model":
        model: Model = pkgutil.resolve_name(self.opener)(path, checkpoint)
        return model


def _holding(*patterns: str) -> Callable[[Path], bool]:
    return lambda path: all(any(path.glob(pattern)) for pattern in patterns)


def _is_keras(path: Path) -> bool:
    if path.is_file() and path.suffix.lower() in (".h5", ".hdf5"):
        from pruner.formats.keras.saved_config import hdf5_model_config

        return hdf5_model_config(path) is not None
    unzipped = _holding("config.json", "metadata.json", "model.weights.*")
    return path.suffix.lower() == ".keras" or unzipped(path)


def is_hugging_face(path: Path) -> bool:
    return _holding("config.json", "*.safetensors")(path)


KINDS = [
    Kind("a .keras input or a whole .h5 model", _is_keras, "pruner.models.keras.model:open_keras"),
    Kind(
        "a Hugging Face folder",
        is_hugging_face,
        "pruner.models.transformers.opening:open_transformers",
    ),
    Kind(
        "a SavedModel",
        lambda path: path.name == "saved_model.pb" or _holding("saved_model.pb*")(path),
        "pruner.models.saved_model.model:open_saved_model",
    ),
]


def kind_of(path: Path, purpose: str = "the comparison") -> Kind:
    for kind in KINDS:
        if kind.matches(path):
            return kind
    *others, last = (kind.description for kind in KINDS)
    call = "shrink_model(model, recipe)" if purpose == "shrink" else _WITH_SAMPLES
    raise RecipeError(
        f"{purpose} runs the model, so it needs {', '.join(others)} or {last}, and {path.name} "
        "holds only weights. In Python, build the model, load these weights into it, and call "
        f"pruner.{call}"
    )
