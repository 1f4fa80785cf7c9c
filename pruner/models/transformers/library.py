"""Calls transformers silently and offline, and turns its failures into short errors."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants
from transformers.utils import logging as library_logging

from pruner.errors import PrunerError
from pruner.models.errors import cause_of


@contextmanager
def calling_transformers(failure: str) -> Iterator[None]:
    """Wrap calls of transformers. Any exception becomes the error "`failure`: its cause"."""
    verbosity, was_offline = library_logging.get_verbosity(), constants.HF_HUB_OFFLINE
    bar_hook = library_logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True})
    )
    library_logging.set_verbosity(logging.CRITICAL)
    constants.HF_HUB_OFFLINE = True  # A config can name another model, such as its backbone.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except PrunerError:
        raise
    except Exception as error:  # A model's own code can fail in any way.
        raise PrunerError(f"{failure}: {cause_of(error)}") from error
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        library_logging.set_verbosity(verbosity)
        library_logging.set_tqdm_hook(bar_hook)
