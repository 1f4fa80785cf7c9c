"""Decides which existing files an output may replace."""

import glob
import json
from collections.abc import Collection, Iterable
from pathlib import Path

from pruner.errors import PrunerError
from pruner.formats.folders import is_plain_name


def check_replaceable(target: Path, inputs: Collection[Path], force: bool) -> None:
    """Refuse a `target` that overlaps an input, or that exists unless `force` is set."""
    for source in inputs:
        real = source.resolve()
        if real.is_relative_to(target) or (target.exists() and target.samefile(real)):
            raise PrunerError(f"the output {target} would replace the input {source}")
        if target.is_relative_to(real):
            raise PrunerError(f"the output {target} would lie inside the input {source}")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not (target.is_file() or target.is_dir()):
        raise PrunerError(f"the output {target} is not a regular file or a folder")
    if not force:
        raise PrunerError(f"{target} exists; use --force (force=True) to replace it")


def check_nothing_lost(folder: Path, contents: Iterable[Path]) -> None:
    """Refuse to replace a folder that has files which the new output lacks.

    So `force` replaces an earlier output, but never empties a folder that was named by mistake.
    `contents` are the paths of the new output's files, relative to it.
    """
    replaced = {folder / path for path in contents}
    replaced.update(*map(shards_of, list(replaced)))
    for path in folder.rglob("*"):
        if path not in replaced and (path.is_symlink() or not path.is_dir()):
            raise PrunerError(
                f"replacing {folder} would delete {path}, which is no part of the output; "
                "remove it or choose another folder"
            )


def outdated_shards(replaced: Collection[Path], inputs: Collection[Path]) -> set[Path]:
    """Return the shards that no index will list once the indexes in `replaced` are replaced."""
    shards = {shard for path in replaced for shard in shards_of(path)} - {*replaced}
    for folder in {shard.parent for shard in shards}:
        for other in set(folder.glob("*.json")) - {*replaced}:
            shards -= shards_of(other)
    protected = {path.resolve() for path in inputs}
    return {shard for shard in shards if shard.resolve() not in protected}


def shards_of(index: Path) -> set[Path]:
    """Return the shards of a TensorFlow, safetensors or Keras index. Other files have none."""
    if index.name.endswith(".index") and index.is_file():
        prefix = glob.escape(index.name.removesuffix(".index"))
        return {*index.parent.glob(f"{prefix}.data-*-of-*"), *index.parent.glob(f"{prefix}.meta")}
    if not (index.match("*.safetensors.*json") or index.match("*.weights.json")):
        return set()
    try:
        listed = json.loads(index.read_bytes())["weight_map"].values()
        names = {name for entry in listed for name in ([entry] if type(entry) is str else entry)}
        paths = {index.with_name(name) for name in names if is_plain_name(name)}
        return {path for path in paths if path.suffix in (".safetensors", ".h5") and path.is_file()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()  # If the index cannot be read, no file is known to be its shard.
