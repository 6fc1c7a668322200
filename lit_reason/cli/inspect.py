"""`lit-reason inspect`: show problems as they were read."""

import io
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lit_reason.cli.parsing import call_with_flags
from lit_reason.data.clusters import clustered
from lit_reason.data.logs.problems import read_logged
from lit_reason.data.sources import ProblemSet, read_problems
from lit_reason.errors import UserError, require
from lit_reason.tasks import AgreeTask
from lit_reason.tasks.choosing import make_task
from lit_reason.terminal import one_line, printable

_SKIPPED_SHOWN = 100


def inspect(
    source: str,
    *,
    task: str = "math",
    jsonl: bool = False,
    show: int = 5,
    training: bool = False,
    question_column: str | None = None,
    answer_column: str | None = None,
    difficulty_column: str | None = None,
    group_column: str | None = None,
    encoding: str | None = None,
) -> None:
    """Show problems as they were read, and the rows that were skipped.

    Args:
        source: A benchmark's name, a Hub id, a file or a folder, as SOURCE:CONFIG:SPLIT. [:K] takes the first K.
        task: The task that the golds are read for, as in `fit`.
        jsonl: Print every problem as a line of JSON: `question`, `answer`, and any `difficulty`, `messages`, `tools`.
        show: How many problems to show.
        training: Read the split that `fit` would train on.
        question_column: The column that holds the question, or several with commas between them.
        answer_column: The column that holds the gold answer.
        difficulty_column: The column that holds the difficulty.
        group_column: The column whose value related rows share, such as a customer or a story.
        encoding: A text file's encoding, such as cp1252, if it is guessed wrongly.
    """
    require(show >= 0, "--show must be 0 or more")
    scorer = make_task(task)
    named: Any = {"question_column": question_column, "answer_column": answer_column, "group_column": group_column}
    named |= {"training": training, "encoding": encoding}
    if isinstance(scorer, AgreeTask):
        found: ProblemSet = read_logged(source, scorer, **named)
    else:
        found = read_problems(source, golds=scorer.golds, difficulty_column=difficulty_column, **named)
    if found.absent_columns:  # with one source, the flag can only be a slip
        raise UserError(f"{source} has no column {found.absent_columns[0]!r}: correct the flag or leave it out")
    scorer.prepare(found.problems)
    if lost := [problem for problem in found.problems if not scorer.gradable(problem)]:
        found.notes.append(
            f"under --task={task}, no reply can be right on {len(lost):,} of the {len(found.problems):,} rows, such as "
            f"{lost[0].question[:40]!r} with the gold {lost[0].gold[:40]!r}: correct them, or choose another task"
        )
    if jsonl:
        _print_jsonl(found)
    else:
        _print_summary(found, show)
    for line in _warnings(found):
        print(line, file=sys.stderr if jsonl else sys.stdout)


def _print_jsonl(found: ProblemSet) -> None:
    for problem in found.problems:
        extras = {"difficulty": problem.difficulty, "messages": problem.chat, "tools": problem.tools}
        extras = {name: value for name, value in extras.items() if value not in (None, ())}
        print(json.dumps({"question": problem.question, "answer": problem.gold, **extras}, default=str))


def _print_summary(found: ProblemSet, show: int) -> None:
    print(f"{found.name}: {len(found.problems):,} problems, {len(found.skipped):,} skipped")
    for role, column in found.columns.items():
        print(f"  {role} from: {one_line(column, 200)}")
    if rated := [problem.difficulty for problem in found.problems if problem.difficulty is not None]:
        print(f"  {len(rated):,} rated, from {min(rated):g} to {max(rated):g}")
    sizes = Counter(problem.cluster for problem in clustered({found.name: found.problems})[found.name])
    if len(sizes) < len(found.problems):
        print(
            f"  related problems count as one, which leaves {len(sizes):,}; the most in one is {max(sizes.values()):,}"
        )
    for number, problem in enumerate(found.problems[:show], 1):
        print(f"\nProblem {number}" + ("" if problem.difficulty is None else f" (difficulty {problem.difficulty:g})"))
        turns = "\n".join(f"{turn['role']}: {turn['content']}{turn.get('tool_calls', '')}" for turn in problem.chat)
        print("  " + printable(turns or problem.question).replace("\n", "\n  "))
        print(f"Answer: {one_line(problem.gold)}")
    if found.skipped or found.notes:
        print()


def _warnings(found: ProblemSet) -> Iterator[str]:
    yield from (f"warning: {one_line(note)}" for note in found.notes)
    if skipped := found.skipped:
        yield f"warning: skipped {len(skipped):,} of {len(skipped) + len(found.problems):,} rows"
        yield from (f"  {one_line(row.describe(found.unit))}" for row in skipped[:_SKIPPED_SHOWN])
    if len(skipped) > _SKIPPED_SHOWN:
        yield f"  and {len(skipped) - _SKIPPED_SHOWN:,} more"


def run(argv: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack a problem's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        call_with_flags(inspect, argv)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough; keep the flush at exit from failing again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
