"""Chooses the reader for the data that was given."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pruner.data.images import read_images
from pruner.data.npz import read_npz
from pruner.data.objects import read_object
from pruner.data.request import ReadRequest
from pruner.data.runnable import Runnable
from pruner.data.samples import Purpose, Samples, in_whole_batches, preprocessed
from pruner.data.tables import read_csv, read_jsonl, read_parquet
from pruner.data.text_files import read_txt
from pruner.errors import PrunerError
from pruner.recipes.data import Columns, DataFile, Evaluation, data_file_problem
from pruner.recipes.paths import user_path

_READERS: dict[str, Callable[[Path, ReadRequest], Samples]] = {
    ".npz": read_npz,
    ".txt": read_txt,
    ".jsonl": read_jsonl,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}


def load_samples(
    given: Any,
    model: Runnable,
    *,
    purpose: Purpose,
    columns: Columns | None = None,
    metric: object = None,
) -> Samples:
    """Read a recipe's `DataFile`, a path or Python data into batches for `model`.

    `columns` and `metric` take the place of those of a `DataFile`.
    """
    if problem := data_file_problem(purpose, given):
        raise PrunerError(problem)
    if isinstance(given, str | os.PathLike):
        given = DataFile(data=os.fspath(given) or ".")
    columns = columns or (given.columns if isinstance(given, DataFile) else None)
    request = ReadRequest(
        model,
        purpose,
        f"the {purpose} data",
        columns=columns.model_dump(exclude_none=True) if columns else {},
        metric=metric or (given.metric if isinstance(given, Evaluation) else None),
    )
    if isinstance(given, DataFile):
        source = f"{purpose} data {given.data}"
        request = replace(request, source=source, limit=given.samples, length=given.length)
        samples = _read_file(user_path(given.data), request)
    else:
        samples = read_object(given, request)
    if preprocess := model.input_spec.preprocess:
        with closing(samples):
            samples = preprocessed(samples, preprocess)
    if size := model.input_spec.batch_size:
        with closing(samples):
            samples = in_whole_batches(samples, size)
    if not samples.count:
        samples.close()
        raise request.error(f"does not fill the model's batch of {size}" if size else "is empty")
    return samples


def _read_file(path: Path, request: ReadRequest) -> Samples:
    reader = read_images if path.is_dir() else _READERS[path.suffix.lower()]
    if request.columns and reader in (read_images, read_txt):
        raise request.error("has no columns; leave `columns` out")
    try:
        return reader(path, request)
    except OSError as error:
        raise request.error(f"cannot be read: {error.strerror or error}") from error
