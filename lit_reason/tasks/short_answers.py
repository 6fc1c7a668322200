"""The `number`, `choice` and `exact` tasks."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from lit_reason.grading.choices import names_another_choice, read_pick
from lit_reason.grading.prose import stated_answer
from lit_reason.records import Problem
from lit_reason.tasks.task import Completion, Task

_TIMES = r"(?: |\\,)?(?:\\times|\\cdot|[×x·*])(?: |\\,)?"
_POWER = f"(?:{_TIMES}10)?" + r"(?:\^-?\d+(?:\.\d+)?|\^\{-?\d+(?:\.\d+)?\}|⁻?[⁰¹²³⁴-⁹]+)"
# A minus after a value subtracts. Digits that belong to a word or a unit, as in H2O and cm^2, are no number.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)}%-])[-−–]\\?[$€£]?)?(?<![A-Za-z\d^_])(?<!\^\{)(?<!\d\.)"
    r"(?P<digits>(?:\d+ ?)?\\[dt]?frac\{-?\d+\}\{\d+\}|(?:\d+ )?\d+/\d+(?!\.?\d)"
    r"|(?:(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)(?:[eE][-+]?\d+|" + _POWER + ")?)"
)
_LETTER = re.compile(r"\(([A-Z])\)|\*\*([A-Z])\b|(?i:option|choice|is) ([A-Z])\b(?! [a-z])")


class GradedTask(Task):
    """A task whose answers the maths grader compares with the gold."""

    golds = "final"
    answer_opening, answer_tokens = "The final answer is", 16

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        return self.grader.grade([each.answer for each in completions], [each.problem for each in completions])

    def gradable(self, problem: Problem) -> bool:
        return self.grader.gradable(problem)


class NumberTask(GradedTask):
    """Right if the last number of the reply equals the gold."""

    name = "number"

    def answer(self, reply: str) -> str | None:
        numbers = _NUMBER.findall(reply)
        return "-" * bool(numbers[-1][0]) + re.sub(r"\{,\}|\\?,", "", numbers[-1][1]) if numbers else None

    def gradable(self, problem: Problem) -> bool:
        return self.answer(problem.gold) is not None


class ChoiceTask(GradedTask):
    """Right if the reply picks the gold's option, by its letter or by its text."""

    name = "choice"

    def answer(self, reply: str) -> str | None:
        lines = [line.strip(" *") for line in reply.splitlines()]
        stated = stated_answer(reply)
        for said in [stated] if stated else (lines[-1], lines[0]):
            if (pick := read_pick(said)) and not names_another_choice(pick[1]):
                return pick[0] if stated or not _letters(reply) - {pick[0]} or not pick[1] else None
        letters = _letters(stated or lines[-1])
        return letters.pop() if len(letters) == 1 and " not " not in lines[-1] else stated or lines[-1]


class ExactTask(Task):
    """Right if the reply is the gold, but for the spaces around it."""

    name = "exact"
    golds = "whole"

    def score(self, answer: str, problem: Problem) -> float:
        return float(unicodedata.normalize("NFC", answer) == unicodedata.normalize("NFC", problem.gold))


def _letters(text: str) -> set[str]:
    return set(map("".join, _LETTER.findall(text)))
