"""The keys of a recipe that name sample data."""

import os
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from pruner.recipes.options import Integer
from pruner.recipes.paths import user_path
from pruner.recipes.validation import StrictModel, one_of

_Metric = Literal[
    "accuracy", "f1", "ndcg", "spearman", "perplexity", "agreement", "cosine", "error"
]
METRICS: tuple[str, ...] = get_args(_Metric)
DATA_SUFFIXES = (".npz", ".txt", ".jsonl", ".csv", ".tsv", ".parquet")
_ADVICE_BY_SUFFIX = {
    ".npy": "save the array with np.savez",
    ".json": "write one JSON object on each line of a .jsonl file",
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save the sheet as CSV UTF-8"),
    **dict.fromkeys((".gz", ".zip", ".zst"), "unpack it first"),
}


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
MetricName = Annotated[_Metric, one_of(*METRICS)]


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


ColumnName = Annotated[
    str, Field(min_length=1), BeforeValidator(_number_as_text, json_schema_input_type=str | int)
]


class Columns(StrictModel):
    """The data's names for its columns, where they differ from these."""

    text: ColumnName | None = None
    text_pair: ColumnName | None = None
    """The second text of each sample, such as the passage that goes with a query."""
    label: ColumnName | None = None
    messages: ColumnName | None = None
    """A chat, as a list of messages that each have a role and a content."""
    group: ColumnName | None = None
    """An id that the rows of one query share."""

    @model_validator(mode="after")
    def _text_or_chat(self) -> Self:
        if self.messages and (self.text or self.text_pair):
            raise ValueError("a sample is a text or a chat, so give `text` or `messages`, not both")
        return self


class DataFile(StrictModel):
    data: Location
    """A folder of images, or an .npz, .txt, .jsonl, .csv, .tsv or .parquet file.

    The path is relative to the recipe.
    """
    columns: Columns | None = None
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


def data_file_problem(purpose: str, data: object) -> str | None:
    """Return a message if `data` names a file that is missing or of an unknown kind.

    The file is not read, so this can be asked before any model is fetched. Data that is not a
    `DataFile` or a path, such as an array, gives None.
    """
    location = data.data if isinstance(data, DataFile) else data
    if not isinstance(location, str | os.PathLike):
        return None
    path, source = user_path(location), f"{purpose} data {os.fspath(location)}"
    try:
        path.stat()
    except (OSError, ValueError) as error:
        return f"{source} cannot be read: {getattr(error, 'strerror', error)}"
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in DATA_SUFFIXES:
        return None
    advice = f"; {_ADVICE_BY_SUFFIX[suffix]}" if suffix in _ADVICE_BY_SUFFIX else ""
    return f"{source} must be a folder of images, or end in {', '.join(DATA_SUFFIXES)}{advice}"
