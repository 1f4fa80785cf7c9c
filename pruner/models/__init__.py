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


KINDS = [
    Kind(
        "a .keras input",
        lambda path: path.suffix.lower() == ".keras",
        "pruner.models.keras.model:open_keras",
    ),
]


def kind_of(path: Path) -> Kind:
    for kind in KINDS:
        if kind.matches(path):
            return kind
    raise RecipeError(
        f"calibration runs the model, so it needs {' or '.join(k.description for k in KINDS)}, "
        f"not {path.name}. In Python, build the model, load these weights into it, and call "
        "pruner.prune_model(model, recipe, calibration=samples)"
    )
