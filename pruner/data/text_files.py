"""Reads text files line by line, and makes samples of a .txt file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from pruner.data.request import ReadRequest
from pruner.data.rows import row_samples
from pruner.data.running_text import window_samples
from pruner.data.samples import Samples
from pruner.data.text import TextRow, text_encoder

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_UTF_8 = "is not UTF-8; save the file in that encoding, which a spreadsheet calls CSV UTF-8"


def read_txt(path: Path, request: ReadRequest) -> Samples:
    """Read windows of running text for a language model, and one sample a line for any other."""
    if request.model.task == "language":
        return window_samples(lambda size: read_lines(path, request, size), request)

    def rows() -> Iterator[TextRow]:
        for number, line in enumerate(read_lines(path, request), 1):
            yield TextRow(f"line {number}", line.strip())

    return row_samples(rows, text_encoder(request))


def read_lines(path: Path, request: ReadRequest, max_size: int = -1) -> Iterator[str]:
    """Yield the lines of a UTF-8 or UTF-16 file, with "\\n" for any kind of line end.

    A line of more than `max_size` characters comes in several parts.
    """
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    number = 1
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(max_size):
                if not line.isascii() and _UNDECODED_BYTE.search(line):
                    raise request.error_at(f"line {number}", _NOT_UTF_8)
                yield line.removeprefix("\ufeff")  # Joined files keep each one's byte-order mark.
                number += line.endswith("\n")
        except UnicodeError:
            raise request.error(_NOT_UTF_8) from None
