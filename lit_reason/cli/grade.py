"""`lit-reason grade`: score saved responses, with no model."""

import contextlib
import itertools
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from lit_reason.cli.parsing import call_with_flags
from lit_reason.data.cells import Unusable, gold_of, question_of, text_of
from lit_reason.data.columns import Column, Columns
from lit_reason.data.tables import read_rows
from lit_reason.errors import UserError, require
from lit_reason.grading.grader import Grader
from lit_reason.grading.reply import read_reply
from lit_reason.records import Problem

_BATCH_ROWS = 256
_LINES_SHOWN = 10
# The first name that a file has is taken.
_NAMES = {
    "gold": "gold gold_answer ground_truth reward_model.ground_truth expected_answer reference target gt answer",
    "response": "response completion model_response model_output output generation prediction",
    "question": "question problem prompt input",
}


@dataclass(frozen=True)
class _Saved:
    line: int
    row: dict[str, Any]
    problem: Problem
    response: str


def grade(
    file: str,
    *,
    output: str | None = None,
    lenient: bool = False,
    gold_column: str | None = None,
    response_column: str | None = None,
    question_column: str | None = None,
    workers: int = 2,
    timeout_seconds: float = 5.0,
) -> None:
    """Score saved responses against their golds, and print a summary.

    Args:
        file: A table with the columns `gold` and `response`. A `question` or `problem` column is used if it is there.
        output: A JSON Lines file for the rows, in order, with `answer` and `correct` added.
        lenient: Also read answers from prose ("the answer is ..."). By default only a box counts, as in training.
        gold_column: The column that holds the gold answer, if it is not found by itself.
        response_column: The column that holds the response.
        question_column: The column that holds the question.
        workers: Processes for symbolic comparisons.
        timeout_seconds: Processor time for one symbolic comparison. Past it the answer counts as wrong.
    """
    source = Path(file).expanduser()
    responses = _read(source, {"gold": gold_column, "response": response_column, "question": question_column})
    counts: Counter[str] = Counter()
    no_gold: list[int] = []
    with (
        contextlib.closing(Grader(workers, timeout_seconds)) as grader,
        _replacing(output, source) as sink,
        tqdm(desc="grading", unit=" rows", disable=None, leave=False) as bar,
    ):
        while batch := list(itertools.islice(responses, _BATCH_ROWS)):
            answers = [read_reply(saved.response, 1, lenient=lenient).answers[0] for saved in batch]
            verdicts = grader.grade(answers, [saved.problem for saved in batch])
            no_gold += [saved.line for saved in batch if not grader.gradable(saved.problem)]
            counts.update(rows=len(batch), correct=sum(verdicts), unanswered=answers.count(None))
            sink.writelines(map(_json_line, batch, answers, verdicts))
            bar.update(len(batch))
    _print_summary(counts, no_gold, grader.failures, lenient)


def _read(source: Path, named: dict[str, str | None]) -> Iterator[_Saved]:
    rows = read_rows(source)
    first = list(itertools.islice(rows, _BATCH_ROWS))
    require(first, f"{source} has no rows: give a table with the columns gold and response")
    columns = Columns([row for _, row in first])
    gold, response, question = (_column(columns, role, named[role], source) for role in _NAMES)
    assert gold and response
    for line, row in itertools.chain(first, rows):
        try:
            problem = Problem(question_of(question(row)) if question else "", _gold(gold(row)))
            reply = _reply(response(row))
        except Unusable as error:
            raise UserError(f"{source}: line {line}: {error}: correct or remove it") from error
        # The output's `answer` is the response's, so a gold under that name needs another.
        yield _Saved(line, {"gold": gold(row)} | row if gold.name == "answer" else row, problem, reply)


def _column(columns: Columns, role: str, name: str | None, source: Path) -> Column | None:
    found = next(filter(None, map(columns.named, [name] if name else _NAMES[role].split())), None)
    optional = role == "question" and not name
    require(
        found or optional, f"{source} has no column {name or role!r}, only {columns}: name one with --{role}_column"
    )
    twin = (
        found
        and not name
        and next((other for other in columns.all if other.key == found.key and other.path != found.path), None)
    )
    if (
        found
        and twin
        and any(found(row) != twin(row) for row in columns.sample if {found.path[0], twin.path[0]} <= row.keys())
    ):
        raise UserError(f"both {found.name!r} and {twin.name!r} could be the {role}: choose one with --{role}_column")
    return found


def _gold(value: Any) -> str:
    """The grader reads a gold that is a worked solution, and says if it finds nothing there."""
    return text_of(value) if type(value) is str and not value.startswith(("['", '["')) else gold_of(value)


def _reply(value: Any) -> str:
    """Text, or the assistant's last message. A model's text is graded whatever it holds."""
    if isinstance(value, list) and value and isinstance(value[-1], dict) and value[-1].get("role") == "assistant":
        value = value[-1].get("content")
    elif isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list):
        raise Unusable("its response is a list (put each response in a row of its own)")
    return value if isinstance(value, str) else text_of(value)


def _print_summary(counts: Counter[str], no_gold: list[int], killed: int, lenient: bool) -> None:
    rows, correct, unanswered = counts["rows"], counts["correct"], counts["unanswered"]
    print(f"{correct:,} of {rows:,} correct ({correct / rows:.1%}), {'lenient' if lenient else 'strict'} mode")
    print(f"{rows - correct - unanswered:,} wrong, {unanswered:,} with no answer, {killed:,} stopped at a limit")
    if not lenient and 2 * unanswered > rows:
        print("Most responses have no \\boxed{} answer: --lenient also reads answers from prose.")
    if no_gold:
        lines = ", ".join(map(str, no_gold[:_LINES_SHOWN])) + (", ..." if len(no_gold) > _LINES_SHOWN else "")
        print(f"warning: {len(no_gold):,} with no usable gold, counted as not correct, at line {lines}")


def _json_line(saved: _Saved, answer: str | None, correct: bool) -> str:
    row = {name: value for name, value in saved.row.items() if name not in ("answer", "correct")}
    return json.dumps(_finite(row) | {"answer": answer, "correct": correct}, default=str) + "\n"


def _finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, which is how pandas writes an empty cell."""
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()}


@contextlib.contextmanager
def _replacing(output: str | None, source: Path) -> Iterator[TextIO]:
    """A file that takes the output's place only once it is complete."""
    path = Path(output or os.devnull).expanduser()
    other_table = path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx")
    require(not other_table, f"--output is written as JSON Lines: name it {path.with_suffix('.jsonl')}")
    try:
        require(not (path.exists() and path.samefile(source)), f"--output is the input file, {path}: choose another")
        if path.exists() and (path.is_symlink() or not path.is_file()):  # such as /dev/stdout
            with path.open("w") as sink:
                yield sink
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with (Path(folder) / path.name).open("w") as sink:
                yield sink
            (Path(folder) / path.name).replace(path)
    except OSError as error:
        raise UserError(f"cannot use {error.filename or path}: {error.strerror}: check the path") from error


def run(argv: list[str]) -> None:
    call_with_flags(grade, argv)
