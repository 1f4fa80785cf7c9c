"""Compares two models, in memory or in files, on the same samples."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import keras

from pruner.data import load_samples
from pruner.errors import PrunerError, PruningWarning, RecipeError
from pruner.evaluation.evaluator import Evaluator
from pruner.evaluation.metric_choice import checked_metric
from pruner.formats import locate, open_checkpoint
from pruner.inference.exported_file import ExportedFile
from pruner.inference.runtimes import runtime_for
from pruner.models import KINDS, kind_of
from pruner.models.keras.model import KerasModel
from pruner.models.precision import PROCESS_SETTINGS
from pruner.models.protocol import Model
from pruner.models.torch_modes import default_torch_modes
from pruner.recipes.data import Columns, data_file_problem
from pruner.recipes.paths import user_path
from pruner.reporting.comparison import Comparison


def compare(
    dense: keras.Layer | str | os.PathLike[str],
    pruned: keras.Layer | str | os.PathLike[str],
    data: Any,
    *,
    metric: str | Callable[[Any, Any], float] | None = None,
    columns: Mapping[str, str] | None = None,
) -> Comparison:
    """Measure what pruning cost, and what it gained if the pruned model has fewer parameters.

    Args:
        dense: A Keras model, the path of a whole model, or `hf://org/name`.
        pruned: The same, after pruning or shrinking, or the path of an .onnx or .tflite file. Such
            a file runs in its runtime, and is timed against `dense` as it is given.
        data: Samples that neither model was fitted to: a path, inputs, or `(inputs, labels)`.
        metric: accuracy, f1, ndcg, spearman, perplexity, agreement, cosine, error, or a function
            of outputs and labels, higher being better. The default follows from the model and
            the labels.
        columns: The data's names for `text`, `text_pair`, `label`, `messages` and `group`, as in
            `{"text": "review"}`.
    """
    wanted = checked_metric(metric)
    named = None if columns is None else Columns.checked(columns, "columns")
    if problem := data_file_problem("evaluation", data):  # Before any download.
        raise PrunerError(problem)
    with default_torch_modes(), ExitStack() as stack:
        before = _opened(dense, stack)
        after = _opened_or_exported(pruned, before, stack)
        samples = load_samples(data, before, purpose="evaluation", columns=named, metric=wanted)
        stack.callback(samples.close)
        evaluator = stack.enter_context(closing(Evaluator(before, samples, wanted)))
        evaluator.check_evidence()
        comparison = evaluator.compare(after)
        if isinstance(after, ExportedFile):
            speedup = evaluator.speedup(after)
            comparison = comparison.with_gain(speedup, baseline="first model", file_size=after.size)
        elif before.parameters != after.parameters:
            smaller = before.parameters / max(after.parameters, 1)
            comparison = comparison.with_gain(evaluator.speedup(after), smaller)
    for message in evaluator.warnings(comparison):
        warnings.warn(message, PruningWarning, stacklevel=2)
    return comparison


def _opened_or_exported(given: object, like: Model, stack: ExitStack) -> Model | ExportedFile:
    """Open `given` in its runtime if it is an .onnx or .tflite file, and otherwise as a model."""
    if isinstance(given, str | os.PathLike) and (runtime := runtime_for(given)):
        return runtime.open(user_path(given), like)
    return _opened(given, stack)


def _opened(given: object, stack: ExitStack) -> Model:
    if isinstance(given, keras.Layer):
        stack.enter_context(PROCESS_SETTINGS)  # Another thread may be pruning the same model.
        return KerasModel(given)
    if not isinstance(given, str | os.PathLike):
        raise PrunerError(
            f"compare takes Keras models or paths, not a {type(given).__name__}; save it, and give "
            "its path"
        )
    if runtime_for(given):
        raise PrunerError(
            f"{os.fspath(given)} can only be the second model of a comparison, because the first "
            "says how samples are prepared; put the model that it was exported from first"
        )
    path = locate(given)
    checkpoint = stack.enter_context(open_checkpoint(path))
    try:
        kind = kind_of(path)
    except RecipeError:
        raise PrunerError(
            f"a comparison runs both models, so it needs "
            f"{' or '.join(kind.description for kind in KINDS)}, not {path.name}. In Python, build "
            "the model, load these weights into it, and pass it to pruner.compare"
        ) from None
    return kind.open(path, checkpoint)
