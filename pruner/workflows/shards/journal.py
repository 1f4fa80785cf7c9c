"""Records a sharded run's finished work on disk, so that an interrupted run can resume."""

import json
import shutil
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter

from pruner.formats.staging import sync
from pruner.formats.stamps import take_stamps
from pruner.recipes.recipe import Recipe
from pruner.reporting.report import TensorReport

# A report row omits its picture from JSON, so the picture is stored beside the row.
_ROWS = TypeAdapter(
    list[tuple[TensorReport, bytes | None]],
    config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"),
)
_SPARSITIES = TypeAdapter(dict[str, float])


def resume_key(recipe: Recipe, inputs: Iterable[Path]) -> str:
    """Return a key that changes with the version, the recipe, or the size or times of an input."""
    stamps = take_stamps(path.resolve() for path in inputs if path.is_file())
    settings = recipe.model_dump_json(exclude={"input", "output"})
    return json.dumps([version("tile-pruner"), settings, {str(p): s for p, s in stamps.items()}])


class Journal:
    """Stores each tensor's allocated sparsity, and the report rows of each finished shard."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)
        for draft in folder.glob("*.draft"):
            draft.unlink(missing_ok=True)

    def sparsities(self) -> dict[str, float] | None:
        path = self.folder / "sparsities.json"
        return _SPARSITIES.validate_json(path.read_bytes()) if path.exists() else None

    def save_sparsities(self, sparsities: dict[str, float]) -> None:
        _write(self.folder / "sparsities.json", _SPARSITIES.dump_json(sparsities))

    def rows(self, shard: Path) -> list[TensorReport] | None:
        """Return the report rows of a written shard, or None if it is not finished."""
        if not (shard.exists() and self._rows_file(shard).exists()):
            return None
        pairs = _ROWS.validate_json(self._rows_file(shard).read_bytes())
        return [row.model_copy(update={"picture": picture}) for row, picture in pairs]

    def save_rows(self, shard: Path, rows: Sequence[TensorReport]) -> None:
        _write(self._rows_file(shard), _ROWS.dump_json([(row, row.picture) for row in rows]))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _rows_file(self, shard: Path) -> Path:
        return self.folder / f"{shard.name}.rows"


def _write(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
