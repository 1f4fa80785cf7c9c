"""Splits a CSV or TSV file into a header and rows of text, as spreadsheets write them."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pruner.data.columns import simplified
from pruner.data.request import ReadRequest
from pruner.data.text_files import read_lines
from pruner.errors import PrunerError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_ROWS_INSPECTED = 20
_MAX_CELL_CHARACTERS = 2**24


class _QuotingError(PrunerError):
    """A quoted cell is never closed, or text follows its closing quote."""


class _Header(NamedTuple):
    """A row that could be the header. Of two, the greater is the more likely."""

    has_text_column: bool
    fits_the_next_rows: bool
    minus_line: int
    width: int


@dataclass(frozen=True)
class DelimitedFile:
    path: Path
    request: ReadRequest
    delimiter: str
    has_quoting: bool = True
    header: tuple[str, ...] = ()
    header_line: int = 0

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line's number and the cells of each row below the header.

        Empty rows are left out. A row has at least as many cells as the header.
        """
        lines = read_lines(self.path, self.request)
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        width, line = len(self.header), 1
        try:
            for cells in reader:
                if line > self.header_line and any(map(str.strip, cells)):
                    if 0 < width < len(cells) and any(map(str.strip, cells[width:])):
                        raise self.request.error_at(
                            f"line {line}",
                            f"has {len(cells)} cells, but the header has {width}; put double "
                            f"quotes around a text that holds {self.delimiter!r}",
                        )
                    yield line, cells + [""] * (width - len(cells))
                line = reader.line_num + 1
        except csv.Error as error:
            raise _QuotingError(
                f"{self.request.source}, line {line}, has a quote that does not end with its cell "
                f'({error}); within a quoted text, write a quote as ""'
            ) from None


def open_delimited(path: Path, request: ReadRequest) -> DelimitedFile:
    """Find the delimiter and the header: those with which the file has its column of text."""
    # The csv module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    files = [DelimitedFile(path, request, delimiter) for delimiter in _DELIMITERS]
    candidates = [candidate for file in files for candidate in _possible_headers(file)]
    if not candidates:
        next(files[0].rows(), None)  # Raises if the first row is malformed.
        raise request.error("is empty")
    file = max(candidates, key=lambda candidate: candidate[0])[1]
    if len(file.header) == 1:
        # The header does not show the delimiter, and a text may hold any other without quotes.
        file = replace(file, delimiter=_NO_DELIMITER)
    if file.delimiter == "\t" or path.suffix.lower() == ".tsv":
        file = replace(file, has_quoting=_is_validly_quoted(file))
    return file


def _possible_headers(file: DelimitedFile) -> Iterator[tuple[_Header, DelimitedFile]]:
    """Yield the first rows, up to the first with several filled cells: titles have only one."""
    columns = file.request.columns
    wanted = {simplified(columns.get(role, role)) for role in ("text", "messages")}
    rows = []
    with suppress(_QuotingError):  # With the wrong delimiter, quotes seem misplaced.
        for row in islice(file.rows(), _ROWS_INSPECTED):
            rows.append(row)
    for index, (line, cells) in enumerate(rows):
        filled = [cell for cell in cells if cell.strip()]
        likelihood = _Header(
            has_text_column=any(simplified(cell) in wanted for cell in filled),
            fits_the_next_rows=len(filled) > 1
            and {len(later) for _, later in rows[index + 1 :]} == {len(cells)},
            minus_line=-line,
            width=len(cells),
        )
        yield likelihood, replace(file, header=tuple(map(str.strip, cells)), header_line=line)
        if len(filled) > 1 and not filled[0].startswith("#"):
            return


def _is_validly_quoted(file: DelimitedFile) -> bool:
    """Return whether the quotes of a TSV file enclose cells, as those of a spreadsheet do.

    In many data sets, a quote is plain text instead.
    """
    try:
        for _ in file.rows():
            pass
    except _QuotingError:
        return False
    return True
