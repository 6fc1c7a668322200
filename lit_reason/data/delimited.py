"""CSV and TSV. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lit_reason.data.header import HEADER_SEARCH_ROWS, Cells, find_header, name_cells, rows_above
from lit_reason.data.rows import MAX_ROW_CHARACTERS, Row, Skipped
from lit_reason.data.text_files import read_lines
from lit_reason.errors import UserError

_SEPARATORS = ",\t;|"
_NOT_A_ROW = re.compile(r"(```\w*|sep=.)\s*")


def read_delimited(path: Path, encoding: str, named: Collection[str]) -> Iterator[tuple[int, Row] | Skipped]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separators = (
        sorted(_SEPARATORS, key=lambda separator: separator != "\t") if path.suffix.lower() != ".csv" else _SEPARATORS
    )
    tops = {separator: _top(read_lines(path, encoding), separator, path) for separator in separators}
    separator = max(tops, key=lambda separator: _fit(tops[separator], named))
    grid = _split(read_lines(path, encoding), separator, path)
    if not (top := tops[separator]):
        yield from (entry for entry in grid if isinstance(entry, Skipped))
        return
    index = find_header(top, named)[1]
    line, header = top[index]
    width = max(len(header), _usual_width(top[index:]))  # rows may end in a separator that the header lacks
    below = (entry for entry in grid if (entry.line if isinstance(entry, Skipped) else entry[0]) > line)
    yield from rows_above(top, index)
    yield from name_cells(header, (_check_width(entry, len(header), width, separator) for entry in below))


def _top(lines: Iterable[str], separator: str, path: Path) -> list[Cells]:
    top: list[Cells] = []
    with suppress(UserError):  # under a wrong separator quotes need not match; the full reading reports real faults
        for entry in islice(_split(lines, separator, path), HEADER_SEARCH_ROWS):
            if not isinstance(entry, Skipped):
                top.append(entry)
    return top


def _usual_width(rows: list[Cells]) -> int:
    return max(Counter(len(cells) for _, cells in rows).items(), key=lambda item: item[::-1])[0]


def _fit(top: list[Cells], named: Collection[str]) -> tuple[int, bool, int]:
    """The right separator gives a header with familiar names, several columns, and rows that are as wide."""
    if not top:
        return -1, False, 0
    familiar, index = find_header(top, named)
    width = len(top[index][1])
    as_wide = sum(len(cells) == width for _, cells in top[index:])
    return familiar, width > 1, as_wide if width > 1 or familiar else 0


def _split(lines: Iterable[str], separator: str, path: Path) -> Iterator[Cells | Skipped]:
    """The rows that are not blank, each with the line on which it starts."""
    last = ""

    def remember() -> Iterator[str]:
        nonlocal last
        for last in lines:  # noqa: UP028
            yield last

    reader = csv.reader(remember(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line:
                raise UserError(
                    f"{path}: the quote that opens on line {line} does not close at the end of a cell: "
                    'close it, and write a quote inside quotes as ""'
                ) from error
            if separator != "\t":
                yield Skipped(line, 'a quote does not close at the end of its cell (write a quote inside quotes as "")')
                continue
            cells = last.rstrip("\n").split("\t")  # many TSV writers never quote, so a quote is only a character
        # A lone pair of quotes is how a table of one column writes an empty cell.
        if (any(map(str.strip, cells)) or last.strip() == '""') and not _NOT_A_ROW.fullmatch(last):
            yield line, cells


def _check_width(entry: Cells | Skipped, named: int, width: int, separator: str) -> Cells | Skipped:
    if isinstance(entry, Skipped) or len(entry[1]) <= named:
        return entry
    line, cells = entry
    if len(cells) > width or any(map(str.strip, cells[named:])):
        return Skipped(line, f"{len(cells)} cells under {named} columns (put quotes around text with {separator!r})")
    return entry
