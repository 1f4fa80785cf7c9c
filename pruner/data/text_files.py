"""Reads .txt and .jsonl files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pruner.data.request import ReadRequest
from pruner.data.samples import Samples
from pruner.data.text import Sentence, sentence_samples, window_samples
from pruner.errors import PrunerError
from pruner.recipes.validation import shorten


def read_txt(path: Path, request: ReadRequest) -> Samples:
    text = _read(path, request)
    if request.model.task == "language":
        return window_samples(text, request)
    return sentence_samples([Sentence(at, line) for at, line in _lines(text)], request)


def read_jsonl(path: Path, request: ReadRequest) -> Samples:
    lines = _lines(_read(path, request))
    return sentence_samples([_parsed(at, line, request) for at, line in lines], request)


def _read(path: Path, request: ReadRequest) -> str:
    if request.model.input_spec.tokenizer is None:
        raise request.lacks("text", "tokenizer")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PrunerError(
            f"{request.source}, line {line}, is not UTF-8; save the file in that encoding"
        ) from None


def _lines(text: str) -> Iterator[tuple[str, str]]:
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", line.strip()


def _parsed(position: str, line: str, request: ReadRequest) -> Sentence:
    def refusal(problem: str) -> PrunerError:
        example = '{"text": "a fine film", "label": 1}'
        return PrunerError(f"{request.source}, {position}, {problem}; write lines like {example}")

    try:
        record: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise refusal(f"is not JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(record, dict):
        raise refusal("is not a JSON object")
    if "text" not in record:
        raise refusal(f'has no "text", only {shorten(list(record))}')
    text, pair = record["text"], record.get("text_pair")
    if not isinstance(text, str) or not isinstance(pair, str | None):
        raise refusal("has a text that is not a string")
    return Sentence(position, text, pair or None, record.get("label"))
