"""Errors whose message is meant for the user: the CLI prints them without a traceback."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

_TORCH_OUT_OF_MEMORY = re.compile(r"can(no|')t allocate memory|not enough memory|bad_alloc", re.I)


class PrunerError(ValueError):
    """A recipe, checkpoint, model or argument that cannot be used as given."""


class PruningWarning(UserWarning):
    """Pruning went ahead, but the result is probably not what was wanted."""


class RecipeError(PrunerError):
    """A valid recipe that does not fit the tensors that it was given."""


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
