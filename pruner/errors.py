"""Errors whose message is meant for the user: the CLI prints them without a traceback."""

import errno
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

_TORCH_OUT_OF_MEMORY = re.compile(r"can(no|')t allocate memory|not enough memory|bad_alloc", re.I)


class PrunerError(ValueError):
    """A recipe, checkpoint, model or argument that cannot be used as given."""


class PruningWarning(UserWarning):
    """Pruning went ahead, but the result is probably not what was wanted."""


class RecipeError(PrunerError):
    """A valid recipe that does not fit the tensors that it was given."""


def warn(message: str) -> None:
    """Issue a `PruningWarning` in the name of the function that calls this one."""
    warnings.warn(message, PruningWarning, stacklevel=2)


def require_extra(extra: str, modules: Iterable[str], feature: str) -> None:
    """Say how to install an extra of this package, unless all its `modules` are there."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise PrunerError(
            f"{feature} needs the `{extra}` extra ({missing[0]} is missing); "
            f"in the project's folder, run: pip install '.[{extra}]'"
        )


def first_few(names: Sequence[str], shown: int) -> str:
    """List names for a message, as in `a, b and 3 more`."""
    listed, others = ", ".join(names[:shown]), len(names) - shown
    return f"{listed} and {others} more" if others > 0 else listed


@contextmanager
def refusing(problem: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn any of `errors` into a PrunerError that states the `problem`, and then the error."""
    try:
        yield
    except PrunerError:
        raise
    except errors as error:
        raise PrunerError(f"{problem}: {error}") from error


@contextmanager
def out_of_memory_as_error() -> Iterator[None]:
    """Turn running out of memory, in Python, TensorFlow or torch, into a one-line error."""
    try:
        yield
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        raise PrunerError(
            "ran out of memory; lower `samples` or `length`, or use a machine with more memory"
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    # By name, because this module must not import TensorFlow or torch.
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ in ("ResourceExhaustedError", "OutOfMemoryError")
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_TORCH_OUT_OF_MEMORY.search(str(error))))
    )
