"""The facts in a report: what was pruned, or would be."""

from typing import Any, Self

from pydantic import BaseModel, Field, computed_field

from pruner.reporting.comparison import Comparison
from pruner.weights.tensors import Role, TensorInfo


class TensorReport(BaseModel, frozen=True):
    """One stored tensor, and what pruning does to it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role
    layout: str | None
    assumed: bool
    """Whether the role or the layout is a guess."""
    follows: str | None
    """The weight of which this is a stored average or copy."""
    weights: int
    skipped: str | None = None
    """Why it was left alone."""
    block: tuple[int, int] | None = None
    removed: int | None = None
    """Weights in removed blocks or units. A dry run estimates it, or gives None."""
    new_shape: tuple[int, ...] | None = None
    """The shape after shrinking."""
    threshold: float | None = None
    """The lowest score that was kept."""
    method: str | None = None
    error: float | None = None
    """The layer's relative output error on the calibration data, weighted as in its fit."""
    note: str | None = None
    picture: bytes | None = Field(default=None, exclude=True, repr=False)
    """The mask as a small greyscale PNG, inputs down and outputs across; white is kept."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sparsity(self) -> float | None:
        return None if self.removed is None else self.removed / max(self.weights, 1)

    @classmethod
    def of(cls, info: TensorInfo, **fields: object) -> Self:
        return cls.model_validate({**vars(info), "weights": info.size, **fields})


class GroupReport(BaseModel, frozen=True):
    """Channels, neurons or heads that are cut together."""

    name: str
    width: int
    kept: int | None
    """Its new width, or None in a dry run that leaves it to a search."""
    whole: str | None
    """Why it was left alone."""
    cuts: tuple[str, ...]


class LayerReport(BaseModel, frozen=True):
    """A residual layer, which `drop_layers` can remove whole."""

    name: str
    weights: int
    dropped: bool | None
    """None in a dry run that leaves the choice to a measurement."""
    obstacle: str | None
    """Why it cannot be dropped."""


class Candidate(BaseModel, frozen=True):
    """One model that a search made and measured."""

    removed: float
    """The share of all weights that it removes."""
    times_faster: float | None
    """Interpolated between the shapes that the search timed, if the goal has a speedup."""
    drop: float
    chosen: bool = False


class ReportData(BaseModel, frozen=True):
    """Totals and a row for each tensor. `Report` adds the ways to show them."""

    tensors: tuple[TensorReport, ...]
    warnings: tuple[str, ...] = ()
    dry_run: bool = False
    groups: tuple[GroupReport, ...] = ()
    layers: tuple[LayerReport, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    rules: tuple[dict[str, Any], ...] = ()
    """The amounts that a search chose, as the `rules` of a recipe."""
    remarks: tuple[str, ...] = ()
    comparison: Comparison | None = None

    def __getitem__(self, name: str) -> TensorReport:
        return {tensor.name: tensor for tensor in self.tensors}[name]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def weights(self) -> int:
        """All of the model's weights, without optimizer state, buffers and stored copies."""
        return sum(
            tensor.weights
            for tensor in self.tensors
            if tensor.role not in ("optimizer", "buffer") and not tensor.follows
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def selected(self) -> int:
        """The weights in the tensors that are pruned."""
        return sum(tensor.weights for tensor in self._selected)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def removed(self) -> int | None:
        counts = [tensor.removed for tensor in self._selected]
        return None if None in counts else sum(filter(None, counts))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sparsity(self) -> float | None:
        """The share of the selected weights that is removed."""
        return None if self.removed is None else self.removed / max(self.selected, 1)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def model_sparsity(self) -> float | None:
        """The share of all weights that is removed."""
        return None if self.removed is None else self.removed / max(self.weights, 1)

    @property
    def is_structured(self) -> bool:
        """Whether units or layers are cut out, as opposed to blocks set to zero."""
        return bool(self.groups or self.layers)

    @property
    def dropped_layers(self) -> list[str]:
        return [layer.name for layer in self.layers if layer.dropped]

    @property
    def _selected(self) -> list[TensorReport]:
        return [tensor for tensor in self.tensors if not (tensor.skipped or tensor.follows)]
