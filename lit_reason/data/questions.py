"""Questions that need no gold, from any source. No row is left out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from lit_reason.data.cells import Unusable
from lit_reason.data.columns import Columns
from lit_reason.data.json_text import json_text
from lit_reason.data.layout import Layout
from lit_reason.data.rows import SAMPLE_ROWS, Row, Skipped
from lit_reason.data.sources import open_rows
from lit_reason.errors import UserError, require

_NOBODY = frozenset(["", "-", "?", "\\n", "n/a", "#n/a", "na", "<na>", "nan", "none", "null", "unknown"])


@dataclass(frozen=True, slots=True)
class QuestionRow:
    row: Row  # as it was read; empty if it is damaged
    question: str  # empty if there is none to ask
    owner: str | None  # see `owner_key`
    fault: str | None  # why there is none, with the row's place


class QuestionTable:
    """The rows of a source, once, in order. With no `owner_column`, all have the same owner."""

    def __init__(self, source: str, question_column: str | None = None, owner_column: str | None = None) -> None:
        asked = {"question": question_column, "owner": owner_column}
        table, named = open_rows(source, {role: name for role, name in asked.items() if name is not None})
        top = list(islice(table.rows, SAMPLE_ROWS))
        require(top, f"{source} has no rows: it needs a question in each, under a header if it is a table")
        sample = [entry[1] for entry in top if not isinstance(entry, Skipped)]
        if isinstance(first := top[0], Skipped):
            require(sample, f"{source} has no usable row ({table.unit} {first.line}: {first.reason}): correct its rows")
        columns = Columns(sample)
        self._owner = None if owner_column is None else columns.named(owner_column)
        require(
            self._owner or owner_column is None,
            f"{source} has no column {owner_column!r}, only {columns}: correct --data.owner_column",
        )
        try:
            self._layout = Layout(sample, named, graded=False)
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        self._entries, self._unit = chain(top, table.rows), table.unit
        self.notes = [*table.notes, *self._layout.notes]  # guesses that the user should hear of
        # The column that holds the whole question, if one does.
        self.column = None if "options" in self._layout.columns else self._layout.columns.get("question")

    def __iter__(self) -> Iterator[QuestionRow]:
        for entry in self._entries:
            if isinstance(entry, Skipped):
                yield QuestionRow({}, "", None, f"{self._unit} {entry.line}: {entry.reason}")
                continue
            line, row = entry
            owner = owner_key(self._owner(row)) if self._owner else ""
            try:
                yield QuestionRow(row, self._layout.asked(row), owner, None)
            except Unusable as reason:
                yield QuestionRow(row, "", owner, f"{self._unit} {line}: {reason}")


def owner_key(value: Any) -> str | None:
    """Equal only for owners that are written alike. None for an empty one: two of those may be two people."""
    if isinstance(value, str):
        empty = value.strip().casefold() in _NOBODY
    elif isinstance(value, float):
        empty = math.isnan(value)
    else:
        empty = value is None or (isinstance(value, list | tuple | dict) and not value)
    return None if empty else json_text(value)
