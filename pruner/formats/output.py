"""Outputs that appear whole or not at all."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from pruner.errors import PrunerError
from pruner.formats.staging import resumable_staging, sync, temporary_staging

FORMAT_SUFFIXES = frozenset(
    {".bin", ".h5", ".json", ".keras", ".npz", ".onnx", ".pt", ".safetensors", ".tflite"}
)


@contextmanager
def staged_output(
    destination: str | os.PathLike[str],
    *,
    inputs: Collection[Path] = (),
    force: bool = False,
    resume_key: str | None = None,
) -> Iterator[Path]:
    """Yield a path to write instead of `destination`, and publish it if the block succeeds.

    The path has the destination's name and lies in an empty folder. It may become a file or a
    folder, or serve as a prefix; files written beside it are published beside the destination.
    Nothing is replaced without `force`, and `inputs` never are. With a `resume_key`, the folder
    may instead hold what a failed run with the same key wrote.
    """
    target = check_output(destination, inputs=inputs, force=force)
    folder = resumable_staging(target, resume_key) if resume_key else temporary_staging(target)
    try:
        with folder as staging:
            new, old = staging / "new", staging / "old"
            new.mkdir(exist_ok=True)
            old.mkdir(exist_ok=True)
            yield new / target.name
            if target.with_name("checkpoint") in map(Path.resolve, inputs):
                # Beside its input, a TensorFlow checkpoint leaves the folder's state file alone.
                (new / "checkpoint").unlink(missing_ok=True)
            written = sorted(new.iterdir(), key=lambda path: _publishing_order(path, target))
            for path in written:
                _check_replaceable(target.with_name(path.name), inputs, force)
                _check_nothing_lost(target.with_name(path.name), path)
            for path in new.rglob("*"):
                sync(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            _publish(written, target.parent, old)
    except OSError as error:
        raise PrunerError(f"{destination} was not written: {error}") from error


def check_output(
    destination: str | os.PathLike[str], *, inputs: Collection[Path] = (), force: bool = False
) -> Path:
    """Return the destination's real path, or refuse it before any work is done."""
    target = Path(os.path.realpath(Path(destination).expanduser()))
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise PrunerError(f"the output cannot take the place of {target}; name a path inside it")
    try:
        _check_replaceable(target, inputs, force)
    except OSError as error:
        raise PrunerError(f"{destination} cannot be written: {error}") from error
    return target


def check_suffix(destination: str | os.PathLike[str], suffix: str) -> None:
    """Refuse a name that promises another format than that of `suffix`; a folder's is empty."""
    given = Path(destination).suffix.lower()
    if given in FORMAT_SUFFIXES and given != suffix.lower():
        kind = f"a {suffix} file" if suffix else "a folder"
        raise PrunerError(f"the output is {kind}, so it cannot be named {destination}")


def _check_replaceable(target: Path, inputs: Collection[Path], force: bool) -> None:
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


def _check_nothing_lost(target: Path, written: Path) -> None:
    """Let `force` replace an earlier output, but not empty a folder named by mistake."""
    if not target.is_dir():
        return
    if not written.is_dir():
        raise PrunerError(f"{target} is a folder, but the output is a file; name the file")
    for path in target.rglob("*"):
        if not (written / path.relative_to(target)).exists():
            raise PrunerError(
                f"replacing {target} would delete {path}, which is no part of the output; "
                "remove it or choose another folder"
            )


def _publishing_order(path: Path, target: Path) -> tuple[bool, bool]:
    """Data first, then the file that readers open, then TensorFlow's pointer to that file."""
    return path.name == "checkpoint", path.name in (target.name, f"{target.name}.index")


def _publish(written: list[Path], folder: Path, old: Path) -> None:
    if len(written) == 1 and written[0].is_file():
        written[0].replace(folder / written[0].name)
    else:
        # The old entry file leaves first and the new one comes last: no reader sees a mixture.
        taken = [folder / path.name for path in reversed(written) if (folder / path.name).exists()]
        moves = [(path, old / path.name) for path in taken]
        moves += [(path, folder / path.name) for path in written]
        _rename_all(moves)
    sync(folder)


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
