"""General instructions that a program can check. A language model wrote them, with their examples and patterns."""

import json
import re
from pathlib import Path

from lit_reason.records import Problem
from lit_reason.tasks.task import Task

SET_NAME = "model-written-instructions"


def instruction_problems() -> list[Problem]:
    """A problem's gold is only an example of a reply that passes."""
    rows = map(json.loads, Path(__file__).with_suffix(".jsonl").read_bytes().splitlines())
    return [Problem(row["question"], row["example"], row=row, source=SET_NAME) for row in rows]


class InstructionsTask(Task):
    """Right if the reply has each of the row's `must` patterns, and none of its `must_not`."""

    name = "instructions"
    own_prompt = True

    def score(self, answer: str, problem: Problem) -> float:
        has_all = all(re.search(pattern, answer) for pattern in problem.row["must"])
        return float(has_all and not any(re.search(pattern, answer) for pattern in problem.row["must_not"]))
