"""Calls transformers silently and offline, and turns its failures into short errors."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from huggingface_hub import constants
from transformers.utils import logging as library_logging

from pruner.errors import PrunerError, PruningWarning
from pruner.models.errors import cause_of
from pruner.models.precision import PROCESS_SETTINGS

_LOGGERS = ("transformers", "sentence_transformers")


class _MatchesLibraryWarnings(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return not issubclass(subclass, PruningWarning)


class _LibraryWarning(Warning, metaclass=_MatchesLibraryWarnings):
    """In a filter, it matches every warning but ours, which another thread may be giving."""


@contextmanager
def without_library_warnings() -> Iterator[None]:
    with PROCESS_SETTINGS, warnings.catch_warnings(action="ignore", category=_LibraryWarning):
        yield


@contextmanager
def calling_transformers(failure: str) -> Iterator[None]:
    """Wrap calls of transformers. Any exception becomes the error "`failure`: its cause".

    The settings that it changes belong to the whole process, so only one thread is inside at once.
    """
    with without_library_warnings(), ExitStack() as restore:
        for logger in map(logging.getLogger, _LOGGERS):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        bar_hook = library_logging.set_tqdm_hook(
            lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True})
        )
        restore.callback(library_logging.set_tqdm_hook, bar_hook)
        restore.callback(setattr, constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
        constants.HF_HUB_OFFLINE = True  # A config can name another model, such as its backbone.
        try:
            yield
        except (PrunerError, MemoryError):
            raise
        except Exception as error:  # A model's own code can fail in any way.
            raise PrunerError(f"{failure}: {cause_of(error)}") from error
