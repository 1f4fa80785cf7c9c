"""Detects that an input file has changed, from its stamp: its size and its times of change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pruner.errors import PrunerError

Stamps = dict[Path, tuple[int, int, int] | None]


def take_stamps(paths: Iterable[Path]) -> Stamps:
    return {path.absolute(): _stamp(path) for path in paths}


@contextmanager
def unchanged(stamps: Stamps) -> Iterator[None]:
    """Raise if a file has changed by the end of the block, in place of any other error."""
    try:
        yield
    except Exception:
        _check(stamps)
        raise
    _check(stamps)


def _check(stamps: Stamps) -> None:
    for path, stamp in stamps.items():
        if _stamp(path) != stamp:
            raise PrunerError(f"{path} changed while it was being read; run this again")


def _stamp(path: Path) -> tuple[int, int, int] | None:
    if not path.exists():
        return None
    state = path.stat()
    return state.st_size, state.st_mtime_ns, state.st_ctime_ns
