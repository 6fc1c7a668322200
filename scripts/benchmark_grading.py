"""Measure the grader against math-verify on public data.

    python scripts/benchmark_grading.py DATA speed       both graders on the same responses, cold, on equal processes
    python scripts/benchmark_grading.py DATA agreement   verdicts against the labels; --show lists the disagreements
    python scripts/benchmark_grading.py DATA golds       every gold against itself and against a near miss
    python scripts/benchmark_grading.py DATA reading     the time to read hostile replies of growing size
    python scripts/benchmark_grading.py DATA numbers     what `number` misreads, with and without the replies' marks

DATA holds `benchmarks/` and `responses/`.
"""

import argparse
import json
import logging
import multiprocessing
import random
import re
import time
from pathlib import Path
from typing import Any

from lit_reason.data.sources import read_problems
from lit_reason.grading.grader import Grader
from lit_reason.grading.markers import find_boxes
from lit_reason.grading.normalise import answer_key
from lit_reason.grading.reply import read_reply
from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.records import Problem
from lit_reason.tasks import NumberTask
from lit_reason.terminal import one_line, table

Row = dict[str, Any]

HOSTILE = ["{", "\\boxed{", "\\boxed{1}", "Answer 1: ", "### Problem 1\n", "<think>", "#", " ", "$", "1,", "answer is "]


def read_responses(data: Path) -> dict[str, list[Row]]:
    paths = sorted((data / "responses").glob("*.jsonl"))
    return {path.stem: [json.loads(line) for line in path.read_bytes().splitlines()] for path in paths}


def read_benchmarks(data: Path) -> list[Problem]:
    """All but HumanEval, whose answers are programs."""
    paths = sorted(path for path in (data / "benchmarks").iterdir() if not path.name.startswith("humaneval"))
    return [problem for path in paths for problem in read_problems(str(path)).problems]


def grade_responses(grader: Grader, rows: list[Row]) -> tuple[list[str | None], list[bool]]:
    marks = ThinkingMarks.of(None)
    answers = [read_reply(marks.standardised(row["response"]), 1, lenient=True).answers[0] for row in rows]
    return answers, grader.grade(answers, [Problem(row["problem"], row["gold"]) for row in rows])


def near_miss(gold: str, draw: random.Random) -> str:
    """The gold with one digit changed. Without digits: another choice, a changed word, or 1 added."""
    if digits := list(re.finditer(r"[0-9]", gold)):
        digit = draw.choice(digits)
        return gold[: digit.start()] + str((int(digit[0]) + draw.randint(1, 9)) % 10) + gold[digit.end() :]
    if letters := list(re.finditer(r"(?<![\\A-Za-z])[A-H](?![A-Za-z])", gold)):
        letter = draw.choice(letters)
        return gold[: letter.start()] + draw.choice("ABCD".replace(letter[0], "")) + gold[letter.end() :]
    if word := re.search(r"(?<![\\A-Za-z])([A-Za-z])([A-Za-z]+)", gold):
        return gold[: word.start()] + word[2] + word[1] + "s" + gold[word.end() :]
    return f"{gold} + 1"


def check_golds(grader: Grader, problems: list[Problem], seed: int = 0) -> tuple[list[str], list[tuple[str, str]]]:
    """The golds that fail against themselves in a box, and the near misses that pass."""
    draw = random.Random(seed)
    boxed = [read_reply(f"Answer 1: \\boxed{{{problem.gold}}}", 1).answers[0] for problem in problems]
    misses = [near_miss(problem.gold, draw) for problem in problems]
    golds = [problem.gold for problem in problems]
    rejected = [gold for gold, right in zip(golds, grader.grade(boxed, problems), strict=True) if not right]
    verdicts = grader.grade(misses, problems)
    return rejected, [(gold, miss) for gold, miss, right in zip(golds, misses, verdicts, strict=True) if right]


def _math_verify(pair: tuple[str, str]) -> bool:
    from math_verify import parse, verify

    logging.disable()
    return bool(verify(parse(f"\\boxed{{{pair[0]}}}"), parse(pair[1])))


def speed(data: Path, processes: int) -> None:
    rows = [row for rows in read_responses(data).values() for row in rows]
    start = time.perf_counter()
    grader = Grader(workers=processes)
    grade_responses(grader, rows)
    grader.close()
    ours = time.perf_counter() - start
    start = time.perf_counter()
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.map(_math_verify, [(row["gold"], row["response"]) for row in rows], chunksize=16)
    theirs = time.perf_counter() - start
    print(f"{len(rows):,} responses, {processes} worker processes each, start-up included")
    print(f"lit-reason {ours:.1f} s, math-verify {theirs:.1f} s: {theirs / ours:.1f} times as fast")


def agreement(data: Path, grader: Grader, show: bool) -> None:
    lines = [["file", "rows", "agree", "math-verify", "accepted against label", "math-verify without those"]]
    for name, rows in read_responses(data).items():
        if rows[0]["label"] is None:
            continue
        answers, verdicts = grade_responses(grader, rows)
        differing = [index for index, row in enumerate(rows) if row["label"] != verdicts[index]]
        accepted = {index for index in differing if verdicts[index]}
        theirs = {index for index, row in enumerate(rows) if row["label"] == row["math_verify"]}
        counts = (len(rows), len(rows) - len(differing), len(theirs), len(accepted), len(theirs - accepted))
        lines.append([name, *map(str, counts)])
        for index in differing if show else ():
            verdict = "accepted" if verdicts[index] else "rejected"
            print(one_line(f"{name}:{index + 1} {verdict} {answers[index]} | gold {rows[index]['gold']}", 200))
    print(table(lines))


def golds(data: Path, grader: Grader) -> None:
    problems = read_benchmarks(data)
    rejected, accepted = check_golds(grader, problems)
    for gold in rejected:
        print(one_line(f"rejected against itself: {gold}"))
    for gold, miss in accepted:
        print(one_line(f"near miss accepted: {miss} | gold {gold}"))
    print(f"{len(problems):,} golds, {len(rejected)} rejected against themselves")
    print(f"{len(accepted)} near misses accepted, {grader.failures} stopped at a limit")


def marked_number(response: str) -> tuple[str, str] | None:
    """The plain number in a reply's last box or closing `A:` line, and the reply without those marks."""
    if closing := re.search(r"\nA: (.*)\Z", response):
        number, unmarked = closing[1], re.sub("<<.*?>>", "", response[: closing.start()])
    else:
        number, unmarked = read_reply(response, 1).answers[0] or "", response
        for box in reversed(find_boxes(response, 0, len(response))):
            unmarked = unmarked[: box.start] + box.content + unmarked[box.end :]
    return (number, unmarked) if re.fullmatch(r"-?\d+(?:\.\d+)?", number) else None


def misread_numbers(rows: list[Row]) -> tuple[int, int, int]:
    """The replies that mark a plain number, and those that `number` misreads with and without the marks."""
    task, marks = NumberTask(), ThinkingMarks.of(None)
    counts = [0, 0, 0]
    for row in rows:
        response = marks.standardised(row["response"])
        if marked := marked_number(response):
            counts[0] += 1
            for column, text in enumerate((response, marked[1]), 1):
                (piece,), _ = task.read(text, 1, questions=[row["problem"]])
                counts[column] += answer_key(piece.answer or "") != answer_key(marked[0])
    return counts[0], counts[1], counts[2]


def numbers(data: Path) -> None:
    lines = [["file", "replies", "misread", "misread without marks"]]
    lines += [[name, *map(str, misread_numbers(rows))] for name, rows in read_responses(data).items()]
    print(table(lines))


def reading() -> None:
    lines = [["repeated", "0.1 MB", "1 MB"]]
    for piece in HOSTILE:
        lines.append([repr(piece)])
        for size in (100_000, 1_000_000):
            text, start = "\\boxed{" + piece * (size // len(piece)), time.perf_counter()
            read_reply(text, 3)
            read_reply(text, 1, lenient=True)
            lines[-1].append(f"{time.perf_counter() - start:.3f} s")
    print(table(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("measure", choices=["speed", "agreement", "golds", "reading", "numbers"])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--show", action="store_true")
    flags = parser.parse_args()
    if flags.measure == "speed":
        speed(flags.data, flags.processes)
    elif flags.measure == "agreement":
        agreement(flags.data, Grader(flags.processes), flags.show)
    elif flags.measure == "golds":
        golds(flags.data, Grader(flags.processes))
    elif flags.measure == "numbers":
        numbers(flags.data)
    else:
        reading()


if __name__ == "__main__":
    main()
