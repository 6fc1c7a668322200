"""Saved responses with their golds, from any table."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_reason.data import choices
from lit_reason.data.cells import Unusable, gold_of, question_of, restore_commands, text_of
from lit_reason.data.columns import Column, Columns
from lit_reason.data.names import CHOICES
from lit_reason.data.rows import SAMPLE_ROWS, Row
from lit_reason.data.tables import read_rows
from lit_reason.errors import UserError, require
from lit_reason.records import Problem

# The first name that a file has is taken.
_NAMES = {
    "gold": "gold gold_answer ground_truth reward_model.ground_truth expected_answer reference target gt answer",
    "response": "response completion model_response model_output output generation prediction",
    "question": "question problem prompt input",
}


@dataclass(frozen=True)
class SavedResponse:
    line: int
    row: Row
    problem: Problem
    response: str


def read_responses(source: Path, part: str | None, named: dict[str, str | None]) -> Iterator[SavedResponse]:
    """Every row, in order. `named` maps `gold`, `response` and `question` to the column that the user asked for."""
    rows = read_rows(source, part, [name for name in named.values() if name])
    first = list(itertools.islice(rows, SAMPLE_ROWS))
    require(first, f"{source} has no rows: give a table with the columns gold and response")
    columns = Columns([row for _, row in first])
    gold, response, question = (_column(columns, role, named[role], source) for role in _NAMES)
    assert gold and response
    listed = columns.ranked(CHOICES, "options") or Column(())
    examples = ((gold(row), _options(listed(row))) for row in columns.sample)
    pointer, _ = choices.find_pointer([pair for pair in examples if pair[1] and isinstance(pair[0], str | int | float)])
    for line, row in itertools.chain(first, rows):
        try:
            asked = question_of(question(row)) if question else ""
            problem = _problem(asked, _gold(gold(row)), _options(listed(row)), pointer)
            reply = _reply(response(row))
        except Unusable as error:
            raise UserError(f"{source}: line {line}: {error}: correct or remove it") from error
        # Grading adds `answer` and `correct`, so a gold or a response under such a name needs another.
        used = {"gold": gold, "response": response}
        kept = {role: column(row) for role, column in used.items() if column.name in ("answer", "correct")}
        yield SavedResponse(line, kept | row, problem, reply)


def _column(columns: Columns, role: str, name: str | None, source: Path) -> Column | None:
    found = next(filter(None, map(columns.named, [name] if name else _NAMES[role].split())), None)
    optional = role == "question" and not name
    require(
        found or optional, f"{source} has no column {name or role!r}, only {columns}: name one with --{role}_column"
    )
    if found and not name:
        for twin in (other for other in columns.all if other.key == found.key and other.path != found.path):
            both = (row for row in columns.sample if {found.path[0], twin.path[0]} <= row.keys())
            require(
                all(found(row) == twin(row) for row in both),
                f"both {found.name!r} and {twin.name!r} could be the {role}: choose one with --{role}_column",
            )
    return found


def _gold(value: Any) -> str:
    """The grader reads a gold that is a worked solution, and says if it finds nothing there."""
    return text_of(value) if type(value) is str and not value.startswith(("['", '["')) else gold_of(value)


def _reply(value: Any) -> str:
    """Text, or the assistant's last message. A model's text is graded whatever it holds."""
    last = value[-1] if isinstance(value, list) and value else value
    if isinstance(last, dict) and last.get("role") == "assistant":
        value = last.get("content")
    elif isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list):
        raise Unusable("its response is a list (put each response in a row of its own)")
    return restore_commands(value) if isinstance(value, str) else text_of(value)


def _options(value: Any) -> list[str]:
    """Nothing if the column holds something else, as the `choices` of a server's reply do."""
    with suppress(Unusable):
        if not (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
            return choices.options_of(value)
    return []


def _problem(question: str, gold: str, options: list[str], pointer: choices.Pointer) -> Problem:
    with suppress(Unusable):  # a gold that is none of the options stays as it is
        if options:
            return Problem(choices.list_options(question, options), choices.letter_of(gold, options, pointer))
    return Problem(question, gold)
