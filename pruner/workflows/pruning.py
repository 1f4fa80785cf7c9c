"""The steps of a run that change weights: choose and refit, by a search or not, and recover."""

from contextlib import ExitStack, closing
from typing import Any

from pruner.data import Samples, thinned
from pruner.data.disk_list import DiskList
from pruner.data.splits import Splits
from pruner.evaluation.evaluator import Evaluator
from pruner.methods import depth
from pruner.methods.context import CalibrationContext, Context
from pruner.methods.importance import Importance
from pruner.methods.outcome import Outcome
from pruner.methods.recovery import recover
from pruner.methods.search import Search
from pruner.methods.search.space import Output
from pruner.methods.validation import ValidationSet
from pruner.models.protocol import Model
from pruner.recipes.plan import Plan
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.comparison import Comparison
from pruner.reporting.progress import Progress
from pruner.workflows.run_config import RunConfig

_ENOUGH_SAMPLES, _ENOUGH_WINDOWS = 1024, 64
"""Recovery gains from any number of samples, but statistics and validation soon have enough."""


class Pruning:
    """Gives each method the samples that it needs. `stack` closes whatever is made for them."""

    def __init__(
        self,
        config: RunConfig,
        context: Context[Plan | ShrinkPlan],
        model: Model,
        splits: Splits,
        stack: ExitStack,
        progress: Progress,
    ) -> None:
        self._recipe, self._prune = config.recipe, config.method_function()
        self._context, self._model, self._splits = context, model, splits
        self._stack, self._progress = stack, progress
        self._enough = _ENOUGH_WINDOWS if model.task == "language" else _ENOUGH_SAMPLES
        self._search: Search | None = None
        self._validation = splits.validation and self._thinned(splits.validation, self._enough // 4)

    def first_outcome(self, evaluator: Evaluator | None, output: Output) -> Outcome:
        train = self._splits.train
        if train is None:
            return self._prune(self._context)
        if self._recipe.recover:
            train = self._thinned(train, self._enough)
        return self._calibrated(train, evaluator, output)

    def _calibrated(self, train: Samples, evaluator: Evaluator | None, output: Output) -> Outcome:
        recipe = self._recipe
        context = self._calibration_context(train.inputs)
        if self._validation is None:
            return self._prune(context)
        validation = ValidationSet(self._model, self._validation)
        self._stack.callback(validation.close)
        if recipe.drop_layers:
            context = depth.with_layers_chosen(context, validation)
        if recipe.searches and recipe.goal and evaluator:
            self._search = Search(context, recipe.goal, self._prune, evaluator, validation, output)
            return self._search.best()
        if recipe.drop_layers:
            return depth.shrink_with_best_refit(context, self._prune, validation)
        return self._prune(context)

    def recovered(self, outcome: Outcome) -> Outcome:
        train, settings = self._splits.train, self._recipe.recover
        if not (settings and train and self._validation):
            return outcome
        context = self._calibration_context(train.inputs)
        return recover(context, outcome, settings, self._validation.inputs)

    def smaller_after_miss(self, comparison: Comparison) -> Outcome | None:
        """If a search's result has proved too slow or too large, return its next one."""
        return self._search.smaller_after_miss(comparison) if self._search else None

    def _calibration_context(self, batches: DiskList) -> CalibrationContext[Any]:
        importance = self._stack.enter_context(closing(Importance(self._model.task)))
        plan, read = self._context.plan, self._context.read
        return CalibrationContext(plan, read, self._model, batches, self._progress, importance)

    def _thinned(self, samples: Samples, count: int) -> Samples:
        return self._stack.enter_context(closing(thinned(samples, count)))
