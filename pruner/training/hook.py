"""Pruning in a training loop of your own."""

import json
import warnings
from typing import Any

import tensorflow as tf

from pruner.errors import PrunerError, PruningWarning
from pruner.recipes.plan import Plan
from pruner.recipes.recipe import Recipe
from pruner.reporting.build import warn_of
from pruner.reporting.report import Report
from pruner.training.blocks import BlockMasking
from pruner.training.checks import check_trainable
from pruner.training.masking import Masking
from pruner.training.schedule import ONE_SHOT, Ramp, ResolvedSchedule, schedule_of
from pruner.training.units import UnitMasking
from pruner.training.variables import PlannedVariables

STATE_VERSION = 1


class PruningHook(tf.Module):
    """Prunes on the recipe's schedule, if you call `step()` after each optimizer step.

    An update that is due at step 0 happens at once: with no schedule, that is the only one.
    With `shrink` it zeroes whole units, which `shrink_model(model)` then cuts out.
    To resume a run, save and restore the hook in a `tf.train.Checkpoint`.

    >>> kernel = tf.Variable([[1.0, 4.0], [3.0, 2.0]], name="kernel")
    >>> hook = PruningHook([kernel], Recipe(sparsity=0.5, schedule={"end_step": 1}))
    >>> hook.step()
    >>> kernel.numpy().tolist()
    [[0.0, 4.0], [3.0, 0.0]]

    Args:
        model_or_variables: A built Keras model, a `tf.Module`, or a list or dict of variables.
        recipe: What to prune, and when.
        ramp: In place of the schedule's formula, a function from the step to the share of the
            final sparsity, between 0 and 1. Inside a `tf.function` it is given an int64 tensor.
        optimizer: One or more with `use_ema` that the model does not hold, to mask their averages.
    """

    def __init__(
        self,
        model_or_variables: Any,
        recipe: Recipe,
        *,
        ramp: Ramp | None = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__()
        check_trainable(recipe)
        planned = PlannedVariables.of(model_or_variables, recipe, optimizer)
        options = schedule_of(recipe, ramp) if recipe.schedule or ramp else ONE_SHOT
        plan, schedule = planned.plan, ResolvedSchedule.of(options, ramp)
        self._masking = (
            BlockMasking(planned, plan, schedule)
            if isinstance(plan, Plan)
            else UnitMasking(planned, plan, schedule)
        )
        with planned.strategy.scope():
            steps = tf.Variable(0, dtype=tf.int64, trainable=False)
        # By position, because Keras's default layer names change from one model to the next.
        self._state = tf.train.Checkpoint(
            header=_Header(self._masking),
            steps=steps,
            masks=list(self._masking.masks.values()),
            thresholds=list(self._masking.thresholds.values()),
        )
        for message in planned.plan.warnings:
            warnings.warn(message, PruningWarning, stacklevel=2)
        self._reach(0)

    @tf.autograph.experimental.do_not_convert
    def step(self) -> None:
        """Count a step, update the masks if that is due, and zero the removed weights."""
        steps = self._state.steps.read_value() + 1
        self._state.steps.assign(steps)
        self._reach(int(steps) if tf.executing_eagerly() else steps)

    @property
    def masks(self) -> dict[str, tf.Tensor]:
        """A bool tensor for each pruned tensor, True where a weight is kept."""
        return self._masking.current_masks()

    @property
    def thresholds(self) -> dict[str, float]:
        """The score that each tensor's blocks, or each group's units, needed at the last update."""
        return self._masking.current_thresholds()

    def report(self) -> Report:
        """Describe the present masks, and warn if they fall short of the recipe."""
        steps = int(self._state.steps.numpy())
        return warn_of(self._masking.report(*self._masking.final_warnings(steps)))

    def _reach(self, step: Any) -> None:
        due = self._masking.schedule.is_update(step)
        if tf.is_tensor(due):
            tf.cond(due, lambda: self._masking.update(step), lambda: None)
        elif due:
            self._masking.update(step)
        # Outside the cond: assigning a distributed weight may have to leave the replica.
        self._masking.apply_all()


class _Header(tf.train.experimental.PythonState):
    """Refuses a checkpoint that this hook cannot continue from."""

    def __init__(self, masking: Masking) -> None:
        self._masking = masking
        self._shapes = [list(mask.shape) for mask in masking.masks.values()]

    def serialize(self) -> str:
        held = bool(self._masking.holds_zeros.numpy())
        return json.dumps({"version": STATE_VERSION, "shapes": self._shapes, "holds_zeros": held})

    def deserialize(self, string_value: str | bytes) -> None:
        saved = json.loads(string_value)
        if saved["version"] != STATE_VERSION:
            raise PrunerError(
                f"the hook's checkpoint has version {saved['version']}, but this release reads "
                f"version {STATE_VERSION}; upgrade pruner"
            )
        if saved["shapes"] != self._shapes:
            raise PrunerError(
                "the hook's checkpoint has masks for other tensors; "
                "resume with the model and recipe that saved it"
            )
        keep_zeros = self._masking.planned.plan.recipe.keep_zeros
        self._masking.holds_zeros.assign(keep_zeros or saved.get("holds_zeros", False))
        self._masking.is_active.assign(True)  # The restored masks may remove weights.
