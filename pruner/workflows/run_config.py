"""A recipe together with its data, and the checks on both that need no TensorFlow."""

import os
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pruner.errors import RecipeError
from pruner.inference.runtimes import Runtime, runtime_for
from pruner.recipes.data import data_file_problem
from pruner.recipes.methods import METHODS
from pruner.recipes.recipe import Recipe
from pruner.recipes.shrinking import ONNX_HAS_NO_CONFIG, ShrinkPlan, plan_shrinking
from pruner.weights.tensors import TensorInfo

if TYPE_CHECKING:
    from pruner.methods.context import Context
    from pruner.methods.outcome import Outcome
    from pruner.models.protocol import Model


@dataclass(frozen=True)
class RunConfig:
    """A recipe with its data, checked against what its method and its other keys need."""

    recipe: Recipe
    calibration: Any
    evaluation: Any
    remedy: str
    """How this caller gives the data of a `key`."""
    runtime: Runtime | None = None
    """What the output is exported for, if it is exported."""

    @classmethod
    def of_files(cls, recipe: Recipe, output: str | os.PathLike[str] | None) -> Self:
        """Configure a run on a checkpoint, whose data is in the files that the recipe names."""
        remedy = "add `{key}: {{data: samples.npz}}`"
        return cls(recipe, recipe.calibration, recipe.evaluation, remedy, runtime_for(output or ""))

    @classmethod
    def of_live_model(cls, recipe: Recipe, calibration: Any, evaluation: Any) -> Self:
        """Data that is passed takes the place of the recipe's own."""
        calibration = recipe.calibration if calibration is None else calibration
        evaluation = recipe.evaluation if evaluation is None else evaluation
        return cls(recipe, calibration, evaluation, "pass {key}=samples")

    @property
    def method(self) -> str:
        return self.recipe.method or ("magnitude" if self.calibration is None else "reconstruct")

    @property
    def has_samples(self) -> bool:
        return self.calibration is not None or self.evaluation is not None

    @property
    def model_is_for(self) -> str | None:
        """The first thing that needs the model itself, and not just its weights."""
        needs = {"shrink": self.recipe.cuts_units, "drop_layers": bool(self.recipe.drop_layers)}
        needs |= {"exporting": self.runtime is not None, **self._needing_calibration()}
        needs |= {"calibration": self.calibration is not None, "evaluation": self.has_samples}
        return next((key for key, needed in needs.items() if needed), None)

    def missing_files(self) -> list[str]:
        """Return a sentence for each data file that is missing or of an unknown kind."""
        given = {"calibration": self.calibration, "evaluation": self.evaluation}
        return list(filter(None, map(data_file_problem, given, given.values())))

    def output_warnings(self) -> list[str]:
        if self.runtime is None or self.runtime.skips_zeros or self.recipe.shrinks:
            return []
        return [
            f"zeros gain nothing in {self.runtime.name}: the file is as large and as slow as the "
            "dense one. Use `shrink` or `drop_layers` for a smaller and faster one"
        ]

    @property
    def unmeasured_remark(self) -> str:
        return f"Quality was not measured; to measure it, {self.remedy.format(key='evaluation')}"

    def method_function(self) -> Callable[["Context[Any]"], "Outcome"]:
        """Import the function that prunes by this recipe's method."""
        function: Callable[[Context[Any]], Outcome] = pkgutil.resolve_name(self.check())
        return function

    def check(self) -> str:
        """Refuse a recipe that lacks the data it needs. Return its method's function by name."""
        for key, needed in self._needing_calibration().items():
            if needed and self.calibration is None:
                remedy = self.remedy.format(key="calibration")
                raise RecipeError(f"{key} needs sample input; {remedy}")
        check_output_fits(self.recipe, self.runtime)
        if self.recipe.goal and self.recipe.goal.needs_samples and not self.has_samples:
            remedy = self.remedy.format(key="evaluation")
            raise RecipeError(f"goal needs samples to measure on; {remedy}")
        method = METHODS[self.method]
        function = method.shrinking if self.recipe.shrinks else method.function
        if function is None:
            able = " or ".join(name for name, other in METHODS.items() if other.shrinking)
            raise RecipeError(f"method: {self.method} cannot shrink; use {able}")
        return function

    def check_can_export(self, source: Path | None = None) -> None:
        """Refuse an export that is known to fail, before the model at `source` is loaded."""
        if self.runtime:
            has_samples = self.calibration is not None
            self.runtime.check_request(self.recipe.quantize, source=source, has_samples=has_samples)

    def _needing_calibration(self) -> dict[str, bool]:
        return {
            f"method: {self.method}": METHODS[self.method].needs == "samples",
            "recover": self.recipe.recover is not None,
            "auto": self.recipe.searches,
            "a number of drop_layers": isinstance(self.recipe.drop_layers, int),
        }


def check_output_fits(recipe: Recipe, runtime: Runtime | None) -> None:
    """Refuse keys that mean nothing for the output. `runtime` is None unless that is exported."""
    if recipe.quantize and runtime is None:
        raise RecipeError(
            "quantize applies to an exported file, so the output must end in .onnx or .tflite"
        )
    if recipe.shrinks or (runtime and runtime.skips_zeros) or not recipe.goal:
        return
    if recipe.goal.speedup:
        raise RecipeError(
            "goal.speedup needs `shrink`, `drop_layers` or a .tflite output: elsewhere, zeros make "
            "no model faster"
        )
    if recipe.goal.max_size and recipe.searches:
        raise RecipeError(
            "a search for goal.max_size needs `shrink`, `drop_layers` or a .tflite output: "
            "elsewhere, zeros make no file smaller"
        )


def ready_to_cut(config: RunConfig, model: "Model") -> "Model":
    """Give a few of the run's samples to a model that needs real ones to try its cuts on."""
    from pruner.data import load_samples  # These need TensorFlow, as any model does.
    from pruner.models.protocol import TriesCuts

    def load() -> Any:
        data = config.evaluation if config.calibration is None else config.calibration
        with closing(load_samples(data, model, purpose="calibration")) as samples:
            return next(iter(samples)).rows(slice(2)).inputs

    can_load = config.has_samples and not config.missing_files()
    return model.with_trial_batch(load) if can_load and isinstance(model, TriesCuts) else model


def plan_cuts(
    config: RunConfig, tensors: Sequence[TensorInfo], model: "Model", dry_run: bool = False
) -> ShrinkPlan:
    """Plan structured pruning. A dry run lists the residual layers even if none is to go."""
    # These need TensorFlow, as any model does.
    from pruner.models.protocol import HasConfig, as_shrinkable, config_obstacle

    recipe, shrinkable = config.recipe, as_shrinkable(model)
    groups = shrinkable.groups() if recipe.cuts_units else []
    layers = shrinkable.residual_layers() if recipe.drop_layers or dry_run else []
    has_config = isinstance(model, HasConfig) and config.runtime is None
    plan = plan_shrinking(recipe, tensors, groups, layers, has_config)
    dropped = [layer.name for layer in plan.dropped]
    if has_config and dropped and (obstacle := config_obstacle(shrinkable, dropped)):
        raise RecipeError(f"drop_layers: {obstacle}. {ONNX_HAS_NO_CONFIG}")
    return plan
