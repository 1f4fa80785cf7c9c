"""What an unfinished run has done, kept on disk so that the next one need not repeat it."""

import json
import shutil
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from pruner.formats.staging import sync
from pruner.formats.stamps import take_stamps
from pruner.recipes.recipe import Recipe
from pruner.reporting.report import TensorReport

# A row leaves its picture out of JSON, so that goes beside it.
_ROWS = TypeAdapter(
    list[tuple[TensorReport, bytes | None]],
    config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"),
)
_SHARES = TypeAdapter(dict[str, float])


def resume_key(recipe: Recipe, inputs: Iterable[Path]) -> str:
    """Changes with the recipe or an input file, whose bytes would take too long to read."""
    stamps = take_stamps(path.resolve() for path in inputs if path.is_file())
    settings = recipe.model_dump_json(exclude={"input", "output"})
    return json.dumps([version("tile-pruner"), settings, {str(p): s for p, s in stamps.items()}])


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)
        for draft in folder.glob("*.draft"):
            draft.unlink(missing_ok=True)

    def shares(self) -> dict[str, float] | None:
        path = self.folder / "shares.json"
        return _SHARES.validate_json(path.read_bytes()) if path.exists() else None

    def note_shares(self, shares: dict[str, float]) -> None:
        self._write(self.folder / "shares.json", _SHARES, shares)

    def rows(self, shard: Path) -> list[TensorReport] | None:
        """The rows of a written shard, or None if it is not finished."""
        if not (shard.exists() and self._receipt(shard).exists()):
            return None
        pairs = _ROWS.validate_json(self._receipt(shard).read_bytes())
        return [row.model_copy(update={"picture": picture}) for row, picture in pairs]

    def note_rows(self, shard: Path, rows: Sequence[TensorReport]) -> None:
        self._write(self._receipt(shard), _ROWS, [(row, row.picture) for row in rows])

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _receipt(self, shard: Path) -> Path:
        return self.folder / f"{shard.name}.rows"

    def _write(self, path: Path, adapter: TypeAdapter[Any], value: object) -> None:
        draft = path.with_suffix(".draft")
        draft.write_bytes(adapter.dump_json(value))
        sync(draft)
        draft.replace(path)
