"""Saved responses with their golds, from any table."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lit_reason.data import names
from lit_reason.data.cells import Unusable, restore_commands, text_of
from lit_reason.data.chats import answer_of, turns_of
from lit_reason.data.columns import Columns
from lit_reason.data.layout import Layout
from lit_reason.data.rows import Row, Skipped
from lit_reason.data.tables import open_table
from lit_reason.errors import UserError
from lit_reason.grading.markers import HEADER
from lit_reason.records import MAY_LACK_GOLD, Golds, Problem

# Where a server's reply holds its text, from the outside in, each with a key that shows it to be a server's.
_WRAPPERS = {"body": "status_code", "choices": "choices", "message": "finish_reason", "text": "finish_reason"}


@dataclass(frozen=True)
class SavedResponse:
    line: int
    row: Row
    problem: Problem
    response: str
    columns: dict[str, str]  # where the gold, the response and any question were found
    position: int = 0  # in a row that `validate` or `predict` wrote, the problem's place in its prompt
    prompt_size: int = 1
    stopped: bool = True  # False if such a row says that the reply was cut off


def read_responses(
    source: Path, part: str | None, named: dict[str, str | None], golds: Golds = "final", encoding: str | None = None
) -> Iterator[SavedResponse]:
    """Every row, in order. `named` maps `gold`, `response` and `question` to the column that the user asked for."""
    columns = Columns(open_table(source, part, list(filter(None, named.values())), encoding), named, source)
    columns.flag = "--{0}_column"
    is_own = {column.name for column in columns.all} >= names.OWN_COLUMNS
    used = {role: columns.find(role, ranks) for role, ranks in (names.OWN_SAVED if is_own else names.SAVED).items()}
    found = {role: column.name for role, column in used.items() if column}
    for role in (*columns.absent, "response", *(() if golds in MAY_LACK_GOLD else ("gold",))):
        if role in columns.absent or not used[role]:
            raise columns.missing(role)
    for line, row, problem in Layout(columns, golds, saved=True).read():
        try:
            if isinstance(problem, Skipped):
                raise Unusable(problem.reason)
            reply = _reply(used["response"](row))
        except Unusable as error:
            raise UserError(f"{source}: {columns.table.unit} {line}: {error}: correct or remove it") from error
        # Grading adds `answer` and `correct`, so a gold or a response under such a name needs another.
        kept = {role: column(row) for role, column in used.items() if column.name in ("answer", "correct")}
        saved = SavedResponse(line, kept | row, problem, reply, found)
        yield _as_own(saved) if is_own else saved


def _as_own(saved: SavedResponse) -> SavedResponse:
    """`predict` does not store a problem's place, but a packed reply's part has the problem's header."""
    row, headers = saved.row, [int(found["number"]) for found in HEADER.finditer(saved.response)]
    position, size = row.get("position"), row.get("prompt_size")
    if not (type(position) is type(size) is int and 0 <= position < size):
        position, size = (headers[-1] - 1, headers[-1] + 1) if len(set(headers) - {0}) == 1 else (0, 1)
    stopped = row.get("truncated") is not True
    problem = replace(saved.problem, row=_as_asked(saved.problem.row))
    return replace(saved, problem=problem, position=position, prompt_size=size, stopped=stopped)


def whole_replies(responses: Iterable[SavedResponse]) -> Iterator[SavedResponse]:
    """`validate` cuts a packed reply into a row for each problem. Where all its rows are there, they are joined."""

    def reply(saved: SavedResponse) -> object:
        return (saved.row.get("prompt"), saved.row.get("sample")) if "prompt_size" in saved.row else saved.line

    for _, grouped in itertools.groupby(responses, reply):
        rows = list(grouped)
        whole = [saved.position for saved in rows] == list(range(rows[0].prompt_size))
        text = "".join(saved.response for saved in rows)
        yield from (replace(saved, response=text) if whole else saved for saved in rows)


def _as_asked(row: Mapping[str, Any]) -> Row:
    """A row of `predict` or `validate` as a reward function expects it: `answer` is the input's, never the model's."""
    kept = {name: value for name, value in row.items() if name != "answer"}
    return kept | {name.removeprefix("original_"): row[name] for name in row if name.startswith("original_")}


def _reply(value: Any) -> str:
    """Text, or the assistant's last message, also inside a server's reply. It is graded whatever it holds."""
    for wrapper, sign in _WRAPPERS.items():
        if isinstance(value, dict) and wrapper in value and sign in value:
            return _reply(value[wrapper])
    if not isinstance(value, str) and turns_of(turns := [value] if isinstance(value, dict) else value):
        value = answer_of(turns)
    if isinstance(value, list):
        if len(value) != 1:
            raise Unusable("its response is a list (put each response in a row of its own)")
        return _reply(value[0])
    return restore_commands(value) if isinstance(value, str) else text_of(value)
