"""What a pruning method returns: its edits, and what the report should say about them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar, cast

from numpy.typing import NDArray

from pruner.masks.arrays import on_host
from pruner.methods.context import Context
from pruner.methods.edits import Edits
from pruner.models.protocol import Model, Values, as_shrinkable
from pruner.recipes.plan import Plan
from pruner.recipes.shrinking import ShrinkPlan
from pruner.reporting.build import build_report, check_removes_something, describe, shrinking_report
from pruner.reporting.comparison import Comparison
from pruner.reporting.report import Candidate, Report
from pruner.weights.groups import removed_indices

ModelType = TypeVar("ModelType", bound=Model)


class KernelResult(NamedTuple):
    """How one kernel was pruned or refitted. The fields are those of its `TensorReport`."""

    method: str | None = None
    threshold: float | None = None
    """The lowest score of a block that stays."""
    error: float | None = None
    """The relative L2 error of the layer's output on the calibration samples."""
    note: str | None = None


@dataclass(frozen=True)
class Outcome:
    """The result of pruning the weights of `context`. No weight has been changed yet."""

    context: Context[Plan | ShrinkPlan]
    edits: Edits
    kernels: Mapping[str, KernelResult] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    """The models that a search measured."""
    rules: tuple[dict[str, Any], ...] = ()
    """The amounts that a search chose, as the rules of a recipe."""

    def noting(self, warnings: Iterable[str] = (), remarks: Iterable[str] = ()) -> Self:
        """Return the same outcome with further warnings or remarks for its report."""
        return replace(
            self, warnings=(*self.warnings, *warnings), remarks=(*self.remarks, *remarks)
        )

    @cached_property
    def changed_tensors(self) -> dict[str, str]:
        """Map the name of each stored tensor that changes to the name of the edited weight.

        The two are the same, except for a tensor that holds a moving average of the weight.
        """
        changed = set(self.edits.changed)
        weights = {info.name: info.follows or info.name for info in self.context.plan.tensors}
        return {name: weight for name, weight in weights.items() if weight in changed}

    def pruned(self, name: str) -> NDArray[Any]:
        """Return the new values of one of `changed_tensors`, as a read-only array."""
        return on_host(self.edits.updated(self.changed_tensors[name], self.context.tensor(name)))

    def values(self) -> Values:
        """Return the new values of all of `changed_tensors`, at their full size."""
        return {name: self.pruned(name) for name in self.changed_tensors}

    def applied_to(self, model: ModelType) -> ModelType:
        """Return the pruned model. `model` stays as it is."""
        edited = model.with_values(self.values())
        if self.edits.dropped:
            edited = cast(ModelType, as_shrinkable(edited).without_layers(self.edits.dropped_names))
        if self.edits.kept_units:
            edited = cast(ModelType, as_shrinkable(edited).cut(self.edits.kept_units))
        return edited

    def pruned_kernels(self) -> list[str]:
        """Return the kernels that lose blocks, lose inputs, or go with a dropped layer."""
        edits = self.edits
        names = {*edits.masks, *removed_indices(edits.kept_units, ["reads"])}
        names = names.union(*(layer.tensors for layer in edits.dropped))
        kernels = (info.name for info in self.context.plan.tensors if info.role == "kernel")
        return [name for name in kernels if name in names]

    def share_removed(self) -> float:
        """Return the share of all the model's weights that the edits remove."""
        return self._tensor_report().model_sparsity or 0

    def report(self, comparison: Comparison | None = None) -> Report:
        """Build the report, with the `comparison` of the pruned and the dense model, if any."""
        report = self._tensor_report()
        check_removes_something(report)
        tensors = (
            row.model_copy(update=self.kernels.get(row.name, KernelResult())._asdict())
            for row in report.tensors
        )
        fields = {
            "tensors": tuple(tensors),
            "warnings": (*report.warnings, *self.warnings),
            "remarks": self.remarks,
            "candidates": self.candidates,
            "rules": self.rules,
            "comparison": comparison,
        }
        return report.model_copy(update=fields)

    def _tensor_report(self) -> Report:
        plan, edits = self.context.plan, self.edits
        refitted = dict.fromkeys(edits.values.keys() - edits.masks.keys(), "refitted, not pruned")
        if isinstance(plan, ShrinkPlan):
            return shrinking_report(plan, edits.kept_units, refitted)
        rows = {n: describe(plan.targets[n], on_host(mask.kept)) for n, mask in edits.masks.items()}
        return build_report(replace(plan, skipped=plan.skipped | refitted), rows)
