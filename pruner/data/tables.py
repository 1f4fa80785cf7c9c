"""Reads CSV, TSV, Parquet and JSONL files, whose rows have named columns."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import tensorflow as tf

from pruner.data.columns import column_error, find_columns, warn_of_unread_columns
from pruner.data.delimited import open_delimited
from pruner.data.request import ReadRequest
from pruner.data.rows import row_samples
from pruner.data.samples import Samples
from pruner.data.text import TextRow, text_encoder
from pruner.data.text_files import read_lines
from pruner.errors import PrunerError

_PARQUET_BATCH_ROWS = 128
_PARQUET_BUFFER_BYTES = 2**20
_TABLE = "a table, which is read as text"
_JSONL_EXAMPLE = 'write lines like {"text": "a fine film", "label": 1}'
_CHAT_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


def read_csv(path: Path, request: ReadRequest) -> Samples:
    """Read a .csv or .tsv file. Every cell is text, so "NA" and "007" stay as they are."""
    encoder = text_encoder(request, _TABLE)
    file = open_delimited(path, request)

    def first_row() -> dict[str, str]:
        return dict(zip(file.header, next(file.rows(), (0, []))[1], strict=False))

    found = _text_columns(file.header, first_row, request)
    warn_of_unread_columns(found, file.header, request)
    indices = {role: file.header.index(name) for role, name in found.items()}

    def rows() -> Iterator[TextRow]:
        for line, cells in file.rows():
            values = {role: cells[index].strip() for role, index in indices.items()}
            yield _text_row(f"line {line}", values, request)

    return row_samples(rows, encoder)


def read_parquet(path: Path, request: ReadRequest) -> Samples:
    """Read only the columns that are needed, a few rows at a time."""
    import pyarrow as pa  # Here, because importing it takes time and memory.
    import pyarrow.parquet as pq

    encoder = text_encoder(request, _TABLE)

    def records(names: Iterable[str], size: int) -> Iterator[dict[str, Any]]:
        for batch in file.iter_batches(size, columns=list(set(names)), use_threads=False):
            yield from batch.to_pylist()

    def rows() -> Iterator[TextRow]:
        for number, record in enumerate(records(found.values(), _PARQUET_BATCH_ROWS), 1):
            values = {role: record[name] for role, name in found.items()}
            if classes:
                values["label"] = tf.nest.map_structure(
                    lambda x: classes.get(x, x), values["label"]
                )
            yield _text_row(f"row {number}", values, request)

    try:
        # Without a buffer size, a row group is read whole, and one may hold the entire file.
        with pq.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            found = _text_columns(names, lambda: next(records(names, 1), {}), request)
            warn_of_unread_columns(found, names, request)
            classes = _stored_classes(file.schema_arrow.metadata, found.get("label"), request)
            return row_samples(rows, encoder)
    except MemoryError:  # pyarrow's is also an ArrowException.
        raise
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise request.error(f"is no readable Parquet file: {error}") from error


def _stored_classes(metadata: Any, column: str | None, request: ReadRequest) -> dict[int, str]:
    """Return the name of each class index, if the file numbers the model's classes otherwise.

    The `datasets` library stores those names in the file's metadata.
    """
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
        names = feature.get("feature", feature)["names"]  # The column may hold lists of classes.
        if request.label_reader.has_another_order(names):
            return dict(enumerate(names))
    return {}


def read_jsonl(path: Path, request: ReadRequest) -> Samples:
    """Read a JSON object from each line. The objects need not all have the same keys."""
    encoder = text_encoder(request, _TABLE)
    found_by_keys: dict[tuple[str, ...], dict[str, str]] = {}

    def columns_of(record: dict[str, Any], position: str) -> dict[str, str]:
        keys = tuple(record)
        if keys not in found_by_keys:
            found = _text_columns(keys, lambda: record, request, position)
            if not found_by_keys:
                warn_of_unread_columns(found, keys, request)
            found_by_keys[keys] = found
        return found_by_keys[keys]

    def rows() -> Iterator[TextRow]:
        for number, line in enumerate(read_lines(path, request), 1):
            if line.strip():
                position = f"line {number}"
                record = _json_object(line, position, request)
                found = columns_of(record, position)
                yield _text_row(position, {r: record[key] for r, key in found.items()}, request)

    return row_samples(rows, encoder)


def _json_object(line: str, position: str, request: ReadRequest) -> dict[str, Any]:
    try:
        record = json.loads(line.strip())
    except (ValueError, RecursionError) as error:
        problem = f"is not JSON ({getattr(error, 'msg', error)}); {_JSONL_EXAMPLE}"
        raise request.error_at(position, problem) from None
    if not isinstance(record, dict):
        raise request.error_at(position, f"is not a JSON object; {_JSONL_EXAMPLE}")
    return record


def _text_columns(
    names: Sequence[str],
    first_row: Callable[[], Mapping[str, Any]],
    request: ReadRequest,
    position: str | None = None,
) -> dict[str, str]:
    """Return the column of each role that is read. One of them is "text" or "messages"."""

    def find(*roles: str) -> dict[str, str]:
        return find_columns(names, roles, request, position)

    found = {} if "messages" in request.columns else find("text", "text_pair")
    if "text" not in found:
        # A column called "message" holds plain text far more often than a chat.
        is_chat = "messages" in request.columns or "messages" in map(str.lower, names)
        if not is_chat:
            raise _no_text_column(names, first_row(), request, position)
        found = find("messages")
    # In other data, a column called "group" can mean anything.
    is_reranking = "text_pair" in found and len(request.model.input_spec.label_names) == 1
    has_groups = "group" in request.columns or request.metric == "ndcg" or is_reranking
    return found | (find("label", "group") if has_groups else find("label"))


def _no_text_column(
    names: Sequence[str], first_row: Mapping[str, Any], request: ReadRequest, position: str | None
) -> PrunerError:
    """Return an error whose example is the column with the longest value in the first row."""
    taken = {"", "label", "text_pair", "group", *request.columns.values()}
    lengths = {
        name: len(str(value))
        for name, value in first_row.items()
        if isinstance(value, str | list) and name not in taken
    }
    example = max(lengths, key=lengths.__getitem__, default=None)
    role = "messages" if example and isinstance(first_row[example], list) else "text"
    return column_error("has no column 'text'", names, role, request, position, example)


def _text_row(position: str, values: Mapping[str, Any], request: ReadRequest) -> TextRow:
    """Check the values of one row, given by role. An empty cell counts as a missing value."""
    text, pair, label, group = map(values.get, ("text", "text_pair", "label", "group"))
    if not (isinstance(text, str | None) and isinstance(pair, str | None)):
        raise request.error_at(position, "has a text that is not a string")
    content = _chat(values["messages"], position, request) if "messages" in values else text
    if "group" in values and content and _is_empty(group):
        raise request.error_at(position, "has no group")
    label = float(label) if isinstance(label, Decimal) else label
    return TextRow(
        position, content or "", pair or None, None if _is_empty(label) else label, group
    )


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _chat(messages: Any, position: str, request: ReadRequest) -> list[dict[str, Any]]:
    """Return a list of messages, which a cell of a CSV file holds as JSON."""
    if _is_empty(messages):
        return []
    if isinstance(messages, str):
        with suppress(ValueError, RecursionError):
            messages = json.loads(messages)
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise request.error_at(position, f"has messages that are not a list like {_CHAT_EXAMPLE}")
    # Parquet gives each message the keys of all the others, and templates test for keys.
    return [
        {key: value for key, value in message.items() if value is not None or key == "content"}
        for message in messages
    ]


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return message.get("content") is not None or bool(message.get("tool_calls"))
