"""The part of a one-shot run that a checkpoint and a live model share: from plan to outcome."""

import pkgutil
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

from pruner.errors import RecipeError
from pruner.recipes.methods import METHODS, Method
from pruner.recipes.plan import Plan
from pruner.recipes.recipe import Recipe
from pruner.reporting.progress import Progress, progress_bar

if TYPE_CHECKING:
    from pruner.methods.job import Read
    from pruner.methods.outcome import Outcome
    from pruner.models.protocol import Model


def method_for(recipe: Recipe, has_samples: bool, remedy: str) -> Method:
    """The recipe's method, if it has what it needs. `remedy` says how to give it samples."""
    name = recipe.method or ("reconstruct" if has_samples else "magnitude")
    if METHODS[name].needs == "samples" and not has_samples:
        raise RecipeError(f"method: {name} needs sample input; {remedy}")
    return METHODS[name]


def run_method(
    method: Method,
    plan: Plan,
    read: "Read",
    open_model: Callable[[], "Model"],
    calibration: Any = None,
    progress: Progress | None = None,
) -> "Outcome":
    """Decide what becomes of each weight. The model is opened only if there are samples."""
    # Here, because a dry run need not wait for TensorFlow.
    from pruner.methods.job import CalibratedJob, Job
    from pruner.models.samples import read_samples, spool_batches
    from pruner.models.spool import Spool

    prune: Callable[[Job], Outcome] = pkgutil.resolve_name(method.function)
    if calibration is None and plan.recipe.calibration is None:
        return prune(Job(plan, read))
    model = open_model()
    if calibration is None and plan.recipe.calibration:
        calibration = read_samples(plan.recipe.calibration.data, model.intake.names)
    bar = nullcontext(progress) if progress else progress_bar("Calibrating")
    with bar as advance, closing(Spool()) as batches:
        spool_batches(calibration, batches)
        return prune(CalibratedJob(plan, read, model, batches, advance))
