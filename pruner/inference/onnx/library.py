"""Calls the ONNX libraries silently, and turns their failures into one-line errors."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime

from pruner.errors import PrunerError
from pruner.models.errors import cause_of

_FATAL_ONLY = 4
_STATUS_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")


@contextmanager
def calling_onnx(failure: str) -> Iterator[None]:
    """Wrap calls of the libraries. Any exception becomes the error "`failure`: its cause"."""
    root, silent = logging.getLogger(), logging.NullHandler()
    disabled = root.manager.disable
    # The quantizer logs to the root logger, which would then install a handler for good.
    root.addHandler(silent)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except PrunerError:
        raise
    except Exception as error:  # They share no exception class, and tracing runs the user's code.
        raise PrunerError(f"{failure}: {_STATUS_CODE.sub('', cause_of(error))}") from error
    finally:
        logging.disable(disabled)
        root.removeHandler(silent)


def quiet_options() -> onnxruntime.SessionOptions:
    """Return the default options of a session, except that it prints no failure that it raises."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options
