"""Questions that need no gold, from any source. No row is left out."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lit_reason.data.cells import NOBODY
from lit_reason.data.json_text import json_text
from lit_reason.data.layout import Layout
from lit_reason.data.layout_warnings import layout_warnings
from lit_reason.data.rows import Row, Skipped
from lit_reason.data.sources import OpenSource, Source
from lit_reason.records import Problem


@dataclass(frozen=True, slots=True)
class QuestionRow:
    row: Row  # as it was read; empty if it is damaged
    problem: Problem  # its question is empty if there is none to ask
    owner: str | None  # see `owner_key`
    fault: str | None  # why there is none, with the row's place

    @property
    def question(self) -> str:
        return self.problem.question


class QuestionTable:
    """The rows of a source, once, in order. With no `owner_column`, all have the same owner."""

    def __init__(
        self,
        source: Source,
        question_column: str | None = None,
        owner_column: str | None = None,
        encoding: str | None = None,
    ) -> None:
        opened = OpenSource(source, {"question": question_column, "owner": owner_column}, False, encoding)
        self._columns, self._count = opened.columns, opened.count
        if "owner" in self._columns.absent:
            raise self._columns.missing("owner")
        self._layout = Layout(self._columns, None)
        self.notes = list(layout_warnings(self._layout))  # guesses that the user should hear of
        parts = self._columns.describe()
        is_whole = not any(role.startswith(("option", "lead-in")) for role in parts)
        self.column = parts.get("question") if is_whole else None  # the one that holds the whole question

    def __iter__(self) -> Iterator[QuestionRow]:
        owners, unit = self._columns.chosen.get("owner"), self._columns.table.unit
        for _, row, problem in islice(self._layout.read(), self._count):
            owner = owner_key(owners(row)) if owners else ""
            if isinstance(problem, Skipped):
                yield QuestionRow(row, Problem("", ""), owner if row else None, problem.describe(unit))
            else:
                yield QuestionRow(row, problem, owner, None)


def owner_key(value: Any) -> str | None:
    """Equal only for owners that are written alike. None for an empty one: two of those may be two people."""
    if isinstance(value, str) and value.strip().casefold() in NOBODY:
        return None
    return None if (key := json_text(value)) in ("null", "[]", "{}") else key
