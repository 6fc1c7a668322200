"""Cells in a grid, from a delimited file or a sheet, as rows under a header."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, repeat
from statistics import multimode
from typing import Any

from lit_reason.data.cells import is_blank, unpack
from lit_reason.data.names import ALL_ANSWER, ALL_QUESTION, column_key
from lit_reason.data.rows import MAX_COLUMNS, Entry, Skipped, StandIn
from lit_reason.errors import require

HEADER_SEARCH_ROWS = 50
Cells = tuple[int, Sequence[Any]]  # a line number and its cells


def find_header(top: Sequence[Cells], named: Collection[str]) -> tuple[int, int]:
    """How many familiar names the header has (0 to 2) and its index among `top`, the first rows that are not blank.

    Without familiar names it is the first row that is as full as most are: a title has fewer cells.
    """
    familiar = (
        ALL_QUESTION | ALL_ANSWER | {column_key(part) for name in named for part in (name, *name.split(","))}
    ) - {""}
    names = [{column_key(cell) for cell in cells if isinstance(cell, str)} & familiar for _, cells in top]
    scores = [min(2, len(found)) for found in names]
    sizes = [sum(not is_blank(cell) for cell in cells) for _, cells in top]
    usual = max(multimode(sizes))
    first_full = next(index for index, size in enumerate(sizes) if size >= usual)
    best = scores.index(max(scores))
    # One familiar word may be a title ("Problems") or a value ("A"), unless it heads a list of questions.
    heads_list = scores[best] == 1 and best == 0 and scores[first_full] == 0 and len(top[0][1]) == 1
    # Under a header with no gold, a row may hold a familiar word beside a letter.
    is_row = first_full < best and scores[first_full] and sum(len(name) > 1 for name in names[best]) == 1
    if (scores[best] == 2 and not is_row) or (heads_list and sizes.count(1) > 1):
        return scores[best], best
    for index in range(1, len(top)):  # a header with no gold: below a blank line, or a bare word above a list
        gap = top[index][0] > top[index - 1][0] + 1
        set_off = (gap and index == 1) if scores[first_full] else (gap or usual == 1)
        if set_off and sizes[index] >= usual and any(len(name) > 1 for name in names[index] - ALL_ANSWER):
            return scores[index], index
    return scores[first_full], first_full


def under_header(grid: Iterator[Cells | Skipped], named: Collection[str], separator: str = "") -> Iterator[Entry]:
    """Give each cell its column's name. With a `separator`, a row that it has cut into too many cells is skipped."""
    start = list(islice(grid, HEADER_SEARCH_ROWS))
    if not (top := [entry for entry in start if not isinstance(entry, Skipped)]):
        yield from (entry for entry in start if isinstance(entry, Skipped))
        return
    index = find_header(top, named)[1]
    yield from _rows_above(top, index)
    header = top[index][1]
    require(len(header) <= MAX_COLUMNS, f"the header has more than {MAX_COLUMNS:,} columns: put one problem in a row")
    names = _unique_names(header)
    unnamed = {name for name, cell in zip(names, header, strict=True) if is_blank(cell)}
    width = max(len(header), *multimode(len(cells) for _, cells in top[index:]))  # rows may end in a separator
    for entry in chain(start[start.index(top[index]) :], grid):
        if isinstance(entry, Skipped):
            yield entry
        elif separator and (len(entry[1]) > width or any(map(str.strip, entry[1][len(header) :]))):
            yield Skipped(entry[0], f"{len(entry[1])} cells under {len(header)} columns (quote any {separator!r})")
        elif entry[1] != header:  # joined files repeat it
            cells = zip(names, chain(map(_unpacked, entry[1]), repeat("")), strict=False)
            yield entry[0], {name: cell for name, cell in cells if not (name in unnamed and is_blank(cell))}


def _rows_above(top: Sequence[Cells], index: int) -> list[Skipped]:
    """Data that lies above the header, as after a sort that took the header along. Titles and details are not data."""
    filled = [[not is_blank(cell) for cell in cells] for _, cells in top[: index + 1]]
    lines = [line for (line, _), shape in zip(top[:index], filled, strict=False) if shape == filled[index]]
    is_data = lines and lines[-1] == top[index - 1][0] and len(lines) > 2 and sum(filled[index]) > 1
    return [Skipped(line, "it lies above the header") for line in lines if is_data]


def _unpacked(cell: Any) -> Any:
    return StandIn(cell, unpack(cell)) if isinstance(cell, str) and cell.startswith(("{", "[{")) else cell


def _unique_names(header: Sequence[Any]) -> list[str]:
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = f"column {position}" if is_blank(cell) else str(cell).strip()
        while name in names:
            name += f" (column {position})"
        names[name] = None
    return list(names)
