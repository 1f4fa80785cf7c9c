"""Recipes: what to prune, and by how much."""

import os
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from pruner.errors import PruningWarning
from pruner.recipes.data import Calibration, Evaluation, Location
from pruner.recipes.goals import Goal, Recover
from pruner.recipes.layers import DropLayers
from pruner.recipes.methods import METHODS
from pruner.recipes.options import (
    Amount,
    Block,
    Integer,
    Layout,
    MaskDefaults,
    Pooling,
    Share,
    ShareOrAuto,
)
from pruner.recipes.paths import user_path
from pruner.recipes.schedule import Schedule
from pruner.recipes.validation import choose, one_of
from pruner.recipes.yaml_file import read_yaml


def _as_globs(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Globs = Annotated[
    tuple[str, ...], BeforeValidator(_as_globs, json_schema_input_type=str | list[str])
]
Allocation = Annotated[Literal["uniform", "global", "erk"], one_of("uniform", "global", "erk")]
Quantize = Annotated[
    Literal["int8", "sparse-int8", "full-integer"], one_of("int8", "sparse-int8", "full-integer")
]
MethodName = Annotated[
    str,
    BeforeValidator(lambda name: choose(name, METHODS)),
    WithJsonSchema({"enum": list(METHODS), "type": "string"}),
]

_EXAMPLES = {
    "calibration": "{data: samples.npz}",
    "evaluation": "{data: dev.npz}",
    "goal": "{max_drop: 1%}",
    "recover": "{epochs: 1}",
}


class Rule(Amount):
    """Settings for some tensors. What it leaves out comes from the recipe."""

    match: Globs
    """A glob, or a list of them, over the names that `pruner inspect` prints."""
    skip: bool = False
    """Leave these tensors alone."""
    role: Annotated[Literal["kernel"], one_of("kernel")] | None = None
    """Prune these tensors even if they are not kernels: embeddings, for example."""
    shrink: Share | None = None
    """The share of units to remove from the groups that these kernels produce."""
    multiple: Integer | None = Field(default=None, ge=1)
    block: Block | None = None
    pooling: Pooling | None = None
    balanced: bool | None = None
    layout: Layout | None = None

    def matches(self, name: str) -> bool:
        return any(name == glob or fnmatchcase(name, glob) for glob in self.match)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        settings = self.model_dump(exclude={"match", "skip"}, exclude_none=True)
        if self.skip and settings:
            raise ValueError(f"a rule that skips cannot also set {', '.join(settings)}")
        if self.balanced and self.threshold is not None:
            raise ValueError("a threshold cannot be balanced; give a sparsity instead")
        if not self.match:
            raise ValueError("match needs at least one glob")
        return self


class Recipe(MaskDefaults):
    """One description of pruning, for a checkpoint, a live model or a training run.

    >>> Recipe(sparsity=0.8, block=(4, 4), rules=[{"match": "head/*", "skip": True}]).block
    (4, 4)
    """

    input: Location | None = None
    """The checkpoint to prune: a path relative to the recipe, or hf://org/name."""
    output: Location | None = None
    """Where to write, relative to the working directory. An .onnx or .tflite name is exported."""
    quantize: Quantize | None = None
    """How an exported file is quantized. Only a .tflite file takes the last two."""
    sparsity: ShareOrAuto | None = None  # type: ignore[assignment]
    """The share of blocks to remove, lowest scores first: 0.8 or 80%. auto searches for a goal."""
    shrink: ShareOrAuto | None = None
    """The share of each group's channels, neurons or heads to cut out. auto searches for a goal."""
    drop_layers: DropLayers | None = None
    """Whole residual layers to remove: a count, their names, or auto to let a search choose."""
    multiple: Integer = Field(default=8, ge=1)
    """Shrinking rounds kept widths to this, where the width is at least four times as large."""
    allocation: Allocation = "uniform"
    """How the sparsity is shared: equally, by score across tensors, or by shape (ERK)."""
    rules: tuple[Rule, ...] = ()
    """Exceptions for some tensors. The first match wins."""
    schedule: Schedule | None = None
    """The ramp to the sparsity. Only training uses it."""
    keep_zeros: bool = False
    """In training, hold the zeros that the model already has."""
    method: MethodName | None = None
    """The default is reconstruct with calibration data, and magnitude without."""
    calibration: Calibration | None = None
    evaluation: Evaluation | None = None
    recover: Recover | None = None
    goal: Goal | None = None

    @property
    def shrinks(self) -> bool:
        """Whether this is structured pruning, which makes a smaller model and no zeros."""
        return self.cuts_units or self.drop_layers is not None

    @property
    def cuts_units(self) -> bool:
        return "shrink" in self._kinds_of_amount()

    @property
    def searches(self) -> bool:
        return "auto" in (*self.amount.values(), self.drop_layers)

    def _kinds_of_amount(self) -> set[str]:
        return {*self.amount, *(key for rule in self.rules for key in rule.amount)}

    def rule_for(self, name: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.matches(name)), None)

    def skips(self, name: str) -> bool:
        rule = self.rule_for(name)
        return bool(rule and rule.skip)

    @model_validator(mode="after")
    def _budget_given(self) -> Self:
        if self.allocation != "uniform" and self.sparsity is None:
            raise ValueError(f"allocation: {self.allocation} needs a top-level sparsity to share")
        return self

    @model_validator(mode="after")
    def _shrinks_or_masks(self) -> Self:
        key = "shrink" if self.cuts_units else "drop_layers"
        if self.shrinks and (others := self._kinds_of_amount() - {"shrink"}):
            raise ValueError(
                f"{key} and {min(others)} exclude each other; shrink first, then prune the result"
            )
        blocks = {self.block, *(rule.block or self.block for rule in self.rules)}
        if self.shrinks and blocks != {(1, 1)}:
            raise ValueError(f"{key} cuts whole units, so it takes no block; see `multiple`")
        return self

    @model_validator(mode="after")
    def _goal_fits(self) -> Self:
        if self.searches and self.goal is None:
            raise ValueError("auto needs something to search for, such as `goal: {max_drop: 1%}`")
        if self.searches and self.allocation != "uniform":
            raise ValueError("auto shares the sparsity by sensitivity; leave out allocation")
        return self

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a recipe, resolving its `input` and its data against its folder."""
        file = Path(path)
        given: Any = read_yaml(file)
        recipe = cls.checked(given, context=str(file))
        is_a_dump = given.keys() >= {*_EXAMPLES, "schedule", "method"}  # A dump has every key.
        for key, example in _EXAMPLES.items():
            if given.get(key, example) is None and not is_a_dump:
                message = f"{file}: {key} is empty, so it does nothing; write `{key}: {example}`"
                warnings.warn(message, PruningWarning, stacklevel=2)

        def beside_file(location: str) -> str:
            return location if "://" in location else str(file.parent / user_path(location))

        resolved: dict[str, Any] = {}
        if recipe.input:
            resolved["input"] = beside_file(recipe.input)
        for key in ("calibration", "evaluation"):
            if samples := getattr(recipe, key):
                resolved[key] = samples.model_copy(update={"data": beside_file(samples.data)})
        return recipe.model_copy(update=resolved)


def check_is_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"expected a Recipe, got {type(recipe).__name__}; "
            "use Recipe(sparsity=0.8) or Recipe.from_yaml(path)"
        )
