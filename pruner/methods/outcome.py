"""What a method has decided, before any weight is changed."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks import zero_blocks
from pruner.masks.arrays import as_tensor, on_host
from pruner.methods.job import Read
from pruner.recipes.plan import Plan, Target
from pruner.reporting.build import describe, final_report
from pruner.reporting.report import Report, TensorReport


class Outcome:
    """Masks, new values and report rows for the weights that `read` gives."""

    def __init__(self, plan: Plan, read: Read) -> None:
        self.plan, self.read = plan, read
        self.kept: dict[str, tf.Tensor] = {}
        """The blocks to keep of each target."""
        self.refitted: dict[str, tf.Tensor] = {}
        """New values, which already have their zeros."""
        self.rows: dict[str, TensorReport] = {}
        self.warnings: list[str] = []

    def keep(self, target: Target, kept: tf.Tensor, **details: object) -> None:
        """Note a target's mask. `details` are further fields of its row."""
        self.kept[target.name] = kept
        self.rows[target.name] = describe(target, on_host(kept), **details)

    @property
    def changed(self) -> Collection[str]:
        return list(self.kept | self.refitted)

    @property
    def changed_with_copies(self) -> dict[str, int]:
        """The size of each stored tensor that changes, averages and copies included."""
        changed = set(self.changed)
        return {t.name: t.size for t in self.plan.tensors if (t.follows or t.name) in changed}

    def updated(self, name: str, values: tf.Tensor) -> tf.Tensor:
        """What becomes of `values`, which are those of a weight or of an average of it."""
        if name in self.refitted:
            return tf.cast(self.refitted[name], values.dtype)
        return zero_blocks(self.kept[name], values, self.plan.targets[name].grid)

    def pruned(self, name: str) -> NDArray[Any]:
        """The new values of a stored tensor, as a read-only array."""
        return on_host(self.updated(self._leaders.get(name, name), as_tensor(self.read(name))))

    def settled(self) -> "Outcome":
        """The same outcome with every mask chosen, if the method leaves that until it is used."""
        return self

    def report(self) -> Report:
        plan = self.plan
        untargeted = self.refitted.keys() - plan.targets.keys()
        skipped = plan.skipped | dict.fromkeys(untargeted, "refitted, not pruned")
        warnings = (*plan.warnings, *self.warnings)
        return final_report(replace(plan, skipped=skipped, warnings=warnings), self.rows)

    @cached_property
    def _leaders(self) -> dict[str, str]:
        return {info.name: info.follows for info in self.plan.tensors if info.follows}
