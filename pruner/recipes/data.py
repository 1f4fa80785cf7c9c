"""The keys of a recipe that name sample data."""

import os
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from pruner.recipes.options import Integer
from pruner.recipes.validation import StrictModel, one_of

_Metric = Literal[
    "accuracy", "f1", "ndcg", "spearman", "perplexity", "agreement", "cosine", "error"
]
METRICS: tuple[str, ...] = get_args(_Metric)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
MetricName = Annotated[_Metric, one_of(*METRICS)]


class DataFile(StrictModel):
    data: Location
    """An .npz, .txt or .jsonl file, or a folder of images, relative to the recipe."""
    samples: Integer | None = Field(default=None, ge=1)
    """The most samples to take, evenly spaced."""
    length: Integer | None = Field(default=None, ge=2)
    """The most tokens in each sample of text."""

    @model_validator(mode="before")
    @classmethod
    def _not_a_bare_path(cls, given: Any) -> Any:
        if isinstance(given, str | os.PathLike):
            key = cls.__name__.lower()
            raise ValueError(f"give the file under `data`, as in `{key}: {{data: samples.npz}}`")
        return given


class Calibration(DataFile):
    """Unlabelled sample input, with which pruning keeps each layer's output close."""


class Evaluation(DataFile):
    """Samples on which the result is compared with the dense model. They may have labels."""

    metric: MetricName | None = None
    """The default follows from the model and the labels."""
