"""`lit-reason grade`: score saved responses, with no model."""

import contextlib
import itertools
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from lit_reason.cli.parsing import call_with_flags
from lit_reason.data.json_text import json_text
from lit_reason.data.responses import SavedResponse, read_responses
from lit_reason.errors import UserError, require
from lit_reason.grading.grader import Grader
from lit_reason.grading.reply import read_reply

_BATCH_ROWS = 256
_LINES_SHOWN = 10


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
        file: A table with the columns `gold` and `response`. Any `question` is used. FILE:SHEET picks a sheet.
        output: A JSON Lines file for the rows, in order, with `answer` and `correct` added.
        lenient: Also read answers from prose ("the answer is ..."). By default only a box counts, as in training.
        gold_column: The column that holds the gold answer, if it is not found by itself.
        response_column: The column that holds the response.
        question_column: The column that holds the question.
        workers: Processes for symbolic comparisons.
        timeout_seconds: Processor time for one symbolic comparison. Past it the answer counts as wrong.
    """
    source, part = _file_and_part(file)
    named = {"gold": gold_column, "response": response_column, "question": question_column}
    responses = read_responses(source, part, named)
    total = sum(1 for _ in read_responses(source, part, named)) if sys.stderr.isatty() else None  # for the bar
    counts: Counter[str] = Counter()
    no_gold: list[int] = []
    with (
        contextlib.closing(Grader(workers, timeout_seconds)) as grader,
        _replacing(output, source) as sink,
        tqdm(desc="grading", total=total, unit=" rows", disable=None, leave=False) as bar,
    ):
        while batch := list(itertools.islice(responses, _BATCH_ROWS)):
            answers = [read_reply(saved.response, 1, lenient=lenient).answers[0] for saved in batch]
            verdicts = grader.grade(answers, [saved.problem for saved in batch])
            no_gold += [saved.line for saved in batch if not grader.gradable(saved.problem)]
            counts.update(rows=len(batch), correct=sum(verdicts), unanswered=answers.count(None))
            sink.writelines(map(_json_line, batch, answers, verdicts))
            bar.update(len(batch))
    _print_summary(counts, no_gold, grader.failures, lenient)


def _file_and_part(file: str) -> tuple[Path, str | None]:
    """`book.xlsx:Sheet2` as `inspect` reads it: a path that exists is taken whole."""
    whole = os.path.expanduser(file)  # noqa: PTH111 (pathlib raises on an unknown ~user)
    path, _, part = whole.rpartition(":")
    return (Path(path), part) if os.path.lexists(path) and not os.path.lexists(whole) else (Path(whole), None)


def _print_summary(counts: Counter[str], no_gold: list[int], killed: int, lenient: bool) -> None:
    rows, correct, unanswered = counts["rows"], counts["correct"], counts["unanswered"]
    print(f"{correct:,} of {rows:,} correct ({correct / rows:.1%}), {'lenient' if lenient else 'strict'} mode")
    print(f"{rows - correct - unanswered:,} wrong, {unanswered:,} with no answer, {killed:,} stopped at a limit")
    if not lenient and 2 * unanswered > rows:
        print("Most responses have no \\boxed{} answer: --lenient also reads answers from prose.")
    if no_gold:
        lines = ", ".join(map(str, no_gold[:_LINES_SHOWN])) + (", ..." if len(no_gold) > _LINES_SHOWN else "")
        print(f"warning: {len(no_gold):,} with no usable gold, counted as not correct, at line {lines}")


def _json_line(saved: SavedResponse, answer: str | None, correct: bool) -> str:
    row = {name: value for name, value in saved.row.items() if name not in ("answer", "correct")}
    return json_text(row | {"answer": answer, "correct": correct}) + "\n"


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
