"""Writes outputs atomically, so that they appear whole or not at all.

An output is written in a hidden staging folder, and then published: renamed into its place.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pruner.errors import PrunerError, refusing
from pruner.formats.replacing import check_nothing_lost, check_replaceable, outdated_shards
from pruner.formats.staging import existing_parent, resumable_staging, sync, temporary_staging
from pruner.recipes.paths import user_path

FORMAT_SUFFIXES = frozenset(
    {".bin", ".h5", ".json", ".keras", ".npz", ".onnx", ".pt", ".safetensors", ".tflite"}
)
_ONE_FILE_SUFFIXES = (".h5", ".hdf5", ".keras", ".npz", ".onnx", ".safetensors", ".tflite")


@contextmanager
def staged_output(
    destination: str | os.PathLike[str],
    *,
    inputs: Collection[Path] = (),
    force: bool = False,
    resume_key: str | None = None,
    contents: Iterable[Path] | None = None,
) -> Iterator[Path]:
    """Yield a path to write instead of `destination`, and publish it if the block succeeds.

    The path has the destination's name and lies in an empty folder. It may become a file or a
    folder, or serve as a prefix; files written beside it are published beside the destination.
    If `destination` ends in a slash, the path is an empty folder already.

    Nothing is replaced without `force`, and `inputs` never are. A folder is replaced only if the
    output has each of its files. That is checked first against `contents`, which by default are
    those of a copy of `inputs`, and again before publishing.

    With a `resume_key`, the folder may instead hold what a failed run with the same key wrote.
    """
    target = check_output(destination, inputs=inputs, force=force)
    folder = resumable_staging(target, resume_key) if resume_key else temporary_staging(target)
    with refusing(f"{destination} was not written", OSError):
        if target.is_dir() and (inputs or contents is not None):
            check_nothing_lost(target, _contents_of_copy(inputs) if contents is None else contents)
        with folder as staging:
            new, old = staging / "new", staging / "old"
            new.mkdir(exist_ok=True)
            old.mkdir(exist_ok=True)
            if _ends_in_slash(destination):
                (new / target.name).mkdir(exist_ok=True)
            yield new / target.name
            if target.with_name("checkpoint") in map(Path.resolve, inputs):
                # Beside its input, a TensorFlow checkpoint leaves the folder's state file alone.
                (new / "checkpoint").unlink(missing_ok=True)
            written = sorted(new.iterdir(), key=lambda path: _publishing_order(path, target))
            for path in written:
                _check_place(target.with_name(path.name), path, inputs, force)
            for path in new.rglob("*"):
                sync(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            outdated = outdated_shards([target.with_name(path.name) for path in written], inputs)
            _publish(written, target.parent, old, outdated)


def check_output(
    destination: str | os.PathLike[str], *, inputs: Collection[Path] = (), force: bool = False
) -> Path:
    """Return the destination's real path, or refuse it before any work is done."""
    with refusing(f"{destination} cannot be written", OSError):
        target = Path(os.path.realpath(user_path(destination)))
        if Path.cwd().is_relative_to(target) or os.path.ismount(target):
            raise PrunerError(
                f"the output cannot take the place of {target}; name a path inside it"
            )
        parent = existing_parent(target)
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            problem = "read-only" if parent.is_dir() else "not a folder"
            raise PrunerError(f"{destination} cannot be written: {parent} is {problem}")
        check_replaceable(target, inputs, force)
    return target


def check_suffix(destination: str | os.PathLike[str], suffix: str) -> None:
    """Refuse a name whose suffix is that of another format. `suffix` is empty for a folder."""
    given = Path(destination).suffix.lower()
    if given in FORMAT_SUFFIXES and given != suffix.lower():
        kind = f"a {suffix} file" if suffix else "a folder"
        raise PrunerError(f"the output is {kind}, so it cannot be named {destination}")
    if suffix.lower() in _ONE_FILE_SUFFIXES and (
        _ends_in_slash(destination) or os.path.isdir(user_path(destination))  # noqa: PTH112
    ):
        raise PrunerError(
            f"{destination} is a folder, but the output is a file; "
            f"name the file, as in {Path(destination, 'model' + suffix)}"
        )


def check_keras_name(destination: str | os.PathLike[str], suffix: str) -> None:
    """Refuse a name under which Keras would not load a whole model in the format of `suffix`."""
    name, suffix = Path(destination).name, suffix.lower()
    if suffix in (".h5", ".hdf5", ".keras") and not name.endswith(suffix):
        raise PrunerError(f"for Keras to load it, the output must end in {suffix}")
    if name.endswith(".weights.h5"):
        raise PrunerError("the output is a whole model, so its name must not end in .weights.h5")


def _ends_in_slash(destination: str | os.PathLike[str]) -> bool:
    return os.fspath(destination).endswith(("/", os.sep))


def _contents_of_copy(inputs: Collection[Path]) -> Iterator[Path]:
    """Yield the relative paths that a copy of `inputs` would have."""
    folders = [path for path in inputs if path.is_dir()]
    for path in inputs:
        root = next((folder for folder in folders if folder in path.parents), path.parent)
        yield path.relative_to(root)


def _check_place(target: Path, written: Path, inputs: Collection[Path], force: bool) -> None:
    """Refuse to publish `written` as `target` if that would lose an input or unrelated files."""
    check_replaceable(target, inputs, force)
    if not target.is_dir():
        return
    if not written.is_dir():
        raise PrunerError(f"{target} is a folder, but the output is a file; name the file")
    check_nothing_lost(target, (path.relative_to(written) for path in written.rglob("*")))


def _publishing_order(path: Path, target: Path) -> tuple[bool, bool]:
    """Sort data files first, then the file that loaders open, then TensorFlow's state file."""
    return path.name == "checkpoint", path.name in (target.name, f"{target.name}.index")


def _publish(written: list[Path], folder: Path, old: Path, outdated: Collection[Path]) -> None:
    """Move `written` into `folder`. The files that they replace, and `outdated`, go to `old`."""
    if len(written) == 1 and written[0].is_file() and not outdated:
        written[0].replace(folder / written[0].name)
    else:
        # The old entry file leaves first and the new one comes last: no reader sees a mixture.
        taken = [folder / path.name for path in reversed(written) if (folder / path.name).exists()]
        moves = [(path, old / path.name) for path in (*taken, *outdated)]
        moves += [(path, folder / path.name) for path in written]
        _rename_all(moves)
    sync(folder)


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename each (source, target), and undo them all if one fails."""
    with ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
