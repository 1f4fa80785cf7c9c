"""What a method has decided, before any weight is changed."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks import zero_blocks
from pruner.masks.arrays import as_tensor, on_host
from pruner.methods.context import Read
from pruner.models.protocol import Model, Shrinkable, Values
from pruner.recipes.plan import Plan, Target
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.build import build_report, check_removes_something, describe, shrinking_report
from pruner.reporting.report import Report, TensorReport
from pruner.weights.groups import Group


class Outcome:
    """Masks, cuts, new values and report rows for the weights that `read` gives."""

    def __init__(self, plan: Plan, read: Read) -> None:
        self.plan, self.read = plan, read
        self.kept: dict[str, tf.Tensor] = {}
        """The blocks to keep of each target."""
        self.kept_units: dict[Group, NDArray[np.bool_]] = {}
        self.refitted: dict[str, tf.Tensor] = {}
        """New values at full size, with zeros in their removed blocks."""
        self.rows: dict[str, TensorReport] = {}
        self.errors: dict[str, float | None] = {}
        self.notes: dict[str, str] = {}
        self.warnings: list[str] = []
        self.remarks: list[str] = []
        self.times_faster: float | None = None
        """If the method has measured that already."""
        self.findings: dict[str, object] = {}
        """Further fields of the report."""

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

    def values(self) -> Values:
        """The new values of every stored tensor that changes, before any cut."""
        return {name: self.pruned(name) for name in self.changed_with_copies}

    def applied_to(self, model: Model) -> Model:
        """The resulting model. `model` stays as it is."""
        if self.kept_units and isinstance(model, Shrinkable):
            return model.with_values(self.values()).cut(self.kept_units)
        return model.with_values(self.values())

    def share_removed(self) -> float:
        """Of all the model's weights."""
        return self._bare_report().model_sparsity or 0

    def report(self) -> Report:
        report = self._bare_report()
        check_removes_something(report)
        tensors = tuple(map(self._annotated, report.tensors))
        fields = {"tensors": tensors, "remarks": tuple(self.remarks), **self.findings}
        return report.model_copy(update=fields)

    def _bare_report(self) -> Report:
        untargeted = self.refitted.keys() - self.plan.targets.keys()
        skipped = self.plan.skipped | dict.fromkeys(untargeted, "refitted, not pruned")
        plan = replace(self.plan, skipped=skipped, warnings=(*self.plan.warnings, *self.warnings))
        if isinstance(plan, ShrinkPlan):
            return shrinking_report(plan, self.kept_units)
        return build_report(plan, self.rows)

    def _annotated(self, row: TensorReport) -> TensorReport:
        note = self.notes.get(row.name, row.note)
        return row.model_copy(update={"error": self.errors.get(row.name, row.error), "note": note})

    @cached_property
    def _leaders(self) -> dict[str, str]:
        return {info.name: info.follows for info in self.plan.tensors if info.follows}
