"""`lit-reason grade`: score saved responses, with no model."""

import contextlib
import itertools
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from lit_reason.cli.parsing import call_with_flags
from lit_reason.data.json_text import json_text
from lit_reason.data.responses import SavedResponse, read_responses, whole_replies
from lit_reason.errors import UserError, require
from lit_reason.grading.grader import Grader
from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.storage.files import replacing
from lit_reason.storage.ownership import require_own
from lit_reason.tasks import Completion, JsonTask, Task
from lit_reason.tasks.choosing import TaskSettings, make_task
from lit_reason.tasks.packing import Piece
from lit_reason.tasks.tool_calls import with_json_calls
from lit_reason.terminal import one_line

_BATCH_ROWS = 256
_LINES_SHOWN = 10
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"))  # /dev/stdout may lead to a file that the shell has opened
_MARKS = ThinkingMarks.of(None)


def grade(
    file: str,
    *,
    output: str | None = None,
    task: str = "math",
    pass_score: float = 1.0,
    url: str | None = None,
    model: str | None = None,
    args: dict[str, Any] | None = None,
    task_timeout: float = 60.0,
    lenient: bool = False,
    gold_column: str | None = None,
    response_column: str | None = None,
    question_column: str | None = None,
    encoding: str | None = None,
    workers: int = 2,
    timeout_seconds: float = 5.0,
) -> None:
    """Score saved responses against their golds, and print a summary.

    Args:
        file: A table with the columns `gold` and `response`. Any `question` is used. FILE:SHEET picks a sheet.
        output: A new JSON Lines file for the rows, in order, with `answer` and `correct` added.
        task: math, number, choice, label, exact, json, code, judge, or the module.name of a reward function or a Task.
        pass_score: The score from which a response counts as correct. --task.pass_score is the same.
        url: For judge: its server. --task.url is the same.
        model: For judge: the server's name for it. --task.model is the same.
        args: The task's other arguments. --task.args is the same.
        task_timeout: Seconds for one call of your own code or of the judge. --task.timeout is the same.
        lenient: For math: also read answers from prose ("the answer is ..."). By default only a box counts.
        gold_column: The column that holds the gold answer, if it is not found by itself.
        response_column: The column that holds the response.
        question_column: The column that holds the question, or several with commas between them.
        encoding: The encoding of a text file, where it cannot be told.
        workers: Processes for symbolic comparisons, or the programs or requests to a judge at once.
        timeout_seconds: Processor time for one symbolic comparison. Past it the answer counts as wrong.
    """
    source, part = _file_and_part(file)
    named = {"gold": gold_column, "response": response_column, "question": question_column}
    at_once = workers if task in ("code", "judge") else None
    scorer = make_task(TaskSettings(task, pass_score, task_timeout, None, args, url, model, at_once))
    scorer.grader = Grader(workers, timeout_seconds)
    scorer.prepare(saved.problem for saved in read_responses(source, part, named, scorer.golds, encoding))
    responses = whole_replies(read_responses(source, part, named, scorer.golds, encoding))
    total = sum(1 for _ in read_responses(source, part, named, scorer.golds, encoding)) if sys.stderr.isatty() else None
    counts: Counter[str] = Counter()
    no_gold: list[int] = []
    columns: dict[str, str] = {}
    with (
        contextlib.closing(scorer.grader),
        _replacing(output, source) as sink,
        tqdm(desc="grading", total=total, unit=" rows", disable=None, leave=False) as bar,
    ):
        while batch := list(itertools.islice(responses, _BATCH_ROWS)):
            pieces, columns = [_read(scorer, saved, lenient) for saved in batch], batch[0].columns
            scores, verdicts = scorer.grade(
                [Completion(s.problem, p.text, p.answer) for s, p in zip(batch, pieces, strict=True)]
            )
            for saved, piece, score, correct in zip(batch, pieces, scores, verdicts, strict=True):
                scored = not math.isnan(score)
                no_gold += [saved.line] if scored and not scorer.gradable(saved.problem) else []
                counts.update(
                    rows=scored, unscored=not scored, correct=correct, unanswered=scored and piece.answer is None
                )
                added: dict[str, object] = {"answer": piece.answer, "correct": correct if scored else None}
                added |= {} if task == "math" else {"score": score}
                row = {name: value for name, value in saved.row.items() if name not in added} | added
                sink.write(f"{json_text(row)}\n".encode())
            bar.update(len(batch))
        if not counts["rows"]:  # the task may know why
            scorer.check([saved.problem for saved in read_responses(source, part, named, scorer.golds, encoding)])
    _print_summary(counts, no_gold, scorer, lenient)
    print(one_line(f"Columns: {', '.join(f'the {role} is in {name!r}' for role, name in columns.items())}."))


def _read(task: Task, saved: SavedResponse, lenient: bool) -> Piece:
    text = _MARKS.standardised(saved.response)
    if isinstance(task, JsonTask):
        text = with_json_calls(text, saved.problem.tools)
    questions = [saved.problem.question] * saved.prompt_size
    pieces, _ = task.read(text, saved.prompt_size, stopped=saved.stopped, lenient=lenient, questions=questions)
    return pieces[saved.position]


def _file_and_part(file: str) -> tuple[Path, str | None]:
    """`book.xlsx:Sheet2` as `inspect` reads it: a path that exists is taken whole."""
    whole = os.path.expanduser(file)  # noqa: PTH111 (pathlib raises on an unknown ~user)
    path, _, part = whole.rpartition(":")
    return (Path(path), part) if os.path.lexists(path) and not os.path.lexists(whole) else (Path(whole), None)


def _print_summary(counts: Counter[str], no_gold: list[int], task: Task, lenient: bool) -> None:
    rows, correct, unanswered = counts["rows"], counts["correct"], counts["unanswered"]
    killed = task.grader.failures
    require(rows, f"the task {task.name} gave no response a score: mend it, or the data")
    how = f"{'lenient' if lenient else 'strict'} mode" if task.name == "math" else f"task {task.description}"
    print(f"{correct:,} of {rows:,} correct ({correct / rows:.1%}), {one_line(how)}")
    print(f"{rows - correct - unanswered:,} wrong, {unanswered:,} with no answer, {killed:,} stopped at a limit")
    if counts["unscored"]:
        print(f"{counts['unscored']:,} more were not scored, and are left out.")
    if task.name == "math" and not lenient and 2 * unanswered > rows:
        print("Most responses have no \\boxed{} answer: --lenient and --task=number read answers from prose.")
    if no_gold:
        lines = ", ".join(map(str, no_gold[:_LINES_SHOWN])) + (", ..." if len(no_gold) > _LINES_SHOWN else "")
        print(f"warning: {len(no_gold):,} with no usable gold, counted as not correct, at line {lines}")


@contextlib.contextmanager
def _replacing(output: str | None, source: Path) -> Iterator[BinaryIO]:
    """A file that takes the output's place only once it is complete."""
    path = Path(output or os.devnull).expanduser()
    other_table = path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx")
    require(not other_table, f"--output is written as JSON Lines: name it {path.with_suffix('.jsonl')}")
    try:
        require(not (path.exists() and path.samefile(source)), f"--output is the input file, {path}: choose another")
        is_stream = path.exists() and (path.parent in _STREAM_FOLDERS or not path.is_file())
        if not is_stream:
            require_own(path)
        with path.open("wb") if is_stream else replacing(path) as sink:
            yield sink
    except OSError as error:
        raise UserError(f"cannot use {error.filename or path}: {error.strerror}: check the path") from error


def run(argv: list[str]) -> None:
    words = (word.replace("--task.timeout", "--task_timeout") for word in argv)
    call_with_flags(grade, [re.sub(r"^--task\.(?=pass_score|url|model|args|workers)", "--", word) for word in words])
