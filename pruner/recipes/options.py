"""The options of one mask, shared by `compute_mask`, recipes and the server."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from pruner.recipes.validation import StrictModel, explain, one_of, shorten

AMOUNTS = ("sparsity", "threshold", "pattern", "shrink")
LONGEST_PATTERN = 256

_PERCENTAGE = r"^\s*(\d+\.?\d*|\.\d+)\s*%\s*$"
_BLOCK = r"^\s*(-?\d+)\s*[xX×*,]\s*(-?\d+)\s*$"
_PATTERN = r"^\s*(\d+)\s*:\s*(\d+)\s*$"


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value}")
    return value


def _read_percentage(value: Any) -> Any:
    if isinstance(value, str) and (match := re.match(_PERCENTAGE, value)):
        share = float(Decimal(match[1]) / 100)  # 33.3% must be exactly the float 0.333
        if share > 1:
            raise ValueError(f"must be between 0% and 100%, got {shorten(value)}")
        return share
    return _not_boolean(value)


def _check_share(value: float) -> float:
    if not 0 <= value <= 1:
        hint = f"; write {value / 100:g} or {value:g}%" if 1 < value <= 100 else ""
        raise ValueError(f"must be between 0 and 1, got {value:g}{hint}")
    return value


def _read_block(value: Any) -> Any:
    if isinstance(value, str) and (match := re.match(_BLOCK, value)):
        return match.groups()
    if isinstance(value, str | int | float) or (
        isinstance(value, list | tuple) and len(value) != 2
    ):
        raise ValueError(f"expected [inputs, outputs], such as [4, 4] or 4x4, got {shorten(value)}")
    return value


def _check_block(block: tuple[int, int]) -> tuple[int, int]:
    if any(size < 1 and size != -1 for size in block):
        raise ValueError(f"sizes must be positive, or -1 for a whole axis, got {shorten(block)}")
    return block


def _read_pattern(value: Any) -> str:
    if isinstance(value, list | tuple) and [type(number) for number in value] == [int, int]:
        value = f"{value[0]}:{value[1]}"
    if not (isinstance(value, str) and (match := re.match(_PATTERN, value))):
        raise ValueError(f"expected kept:group, such as '2:4', got {shorten(value)}")
    kept, group = map(int, match.groups())
    if not 1 <= kept <= group <= LONGEST_PATTERN:
        raise ValueError(f"kept:group needs 1 <= kept <= group <= {LONGEST_PATTERN}")
    return f"{kept}:{group}"


def _check_layout(layout: str) -> str:
    letters = layout.strip().lower()
    if not {"i", "o"} <= set(letters) <= {"i", "o", "s"}:
        raise ValueError(
            "expected a letter per axis: i (input), o (output) and any s (spatial), "
            f"such as io or oiss, got {shorten(layout)}"
        )
    return letters


def _or_text(schema: dict[str, Any], pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [schema, {"type": "string", "pattern": pattern}]})


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Share = Annotated[
    float,
    BeforeValidator(_read_percentage),
    AfterValidator(_check_share),
    _or_text({"type": "number", "minimum": 0, "maximum": 1}, _PERCENTAGE),
]
_SHARE = TypeAdapter(Share)


def _read_share_or_auto(value: Any) -> Any:
    """Read a share or auto. Pydantic's own union would give an error for each form."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return _SHARE.validate_python(value)
    except ValidationError as error:
        raise ValueError(explain(error)[0]) from None


ShareOrAuto = Annotated[
    float | Literal["auto"],
    BeforeValidator(_read_share_or_auto),
    WithJsonSchema({"anyOf": [*_SHARE.json_schema()["anyOf"], {"const": "auto"}]}),
]
Threshold = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Pattern = Annotated[
    str, BeforeValidator(_read_pattern), WithJsonSchema({"type": "string", "pattern": _PATTERN})
]
Block = Annotated[
    tuple[Integer, Integer],
    BeforeValidator(_read_block),
    AfterValidator(_check_block),
    _or_text(
        {
            "type": "array",
            "items": {"type": "integer", "minimum": -1},
            "minItems": 2,
            "maxItems": 2,
        },
        _BLOCK,
    ),
]
Pooling = Annotated[Literal["mean", "max", "l2"], one_of("mean", "max", "l2")]
Layout = Annotated[str, AfterValidator(_check_layout)]


class Amount(StrictModel):
    """How much to remove, said in at most one way."""

    sparsity: Share | None = None
    """The share of blocks to remove, lowest scores first: 0.8 or 80%."""
    threshold: Threshold | None = None
    """Keep the blocks that score at or above this."""
    pattern: Pattern | None = None
    """2:4 keeps 2 of every 4 consecutive blocks along the inputs."""

    @property
    def amount(self) -> dict[str, Any]:
        """The one that is given, as `{key: value}`, or nothing."""
        return {key: value for key in AMOUNTS if (value := getattr(self, key, None)) is not None}

    @model_validator(mode="after")
    def _at_most_one(self) -> Self:
        if len(self.amount) > 1:
            raise ValueError(f"{' and '.join(self.amount)} exclude each other; give one")
        return self


class MaskDefaults(Amount):
    """Every option of a mask, with the amount left open."""

    block: Block = (1, 1)
    """[inputs, outputs], whatever the storage order; -1 spans the axis."""
    pooling: Pooling = "mean"
    """How a block's magnitudes become its score; l2 is their root mean square."""
    balanced: bool = False
    """Meet the sparsity within each column of output blocks."""
    layout: Layout | None = None
    """A letter per axis: i for input, o for output, s for spatial."""

    @model_validator(mode="after")
    def _balance_needs_a_count(self) -> Self:
        if self.balanced and self.threshold is not None:
            raise ValueError("a threshold cannot be balanced; give a sparsity instead")
        return self


class MaskOptions(MaskDefaults):
    """Every option of a mask, with exactly one of sparsity, threshold and pattern."""

    @model_validator(mode="after")
    def _amount_given(self) -> Self:
        if not self.amount:
            raise ValueError("give one of sparsity, threshold and pattern")
        return self

    @property
    def kept_and_group(self) -> tuple[int, int]:
        kept, group = map(int, str(self.pattern).split(":"))
        return kept, group
