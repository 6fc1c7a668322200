"""The `number`, `choice` and `exact` tasks."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from lit_reason.grading.choices import names_another_choice, read_pick
from lit_reason.grading.final_number import final_number
from lit_reason.grading.prose import own_turn, stated_answer
from lit_reason.records import Problem
from lit_reason.tasks.task import Completion, Task

_LETTER = re.compile(r"\(([A-Z])\)|\*\*([A-Z])\b|(?i:option|choice|is) ([A-Z])\b(?! [a-z])")


class GradedTask(Task):
    """A task whose answers the maths grader compares with the gold."""

    golds = "final"

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        return self.grader.grade([each.answer for each in completions], [each.problem for each in completions])

    def gradable(self, problem: Problem) -> bool:
        return self.grader.gradable(problem)


class ProseTask(Task):
    """A task that finds the answer that a reply in prose commits to."""

    answer_opening, answer_tokens = "The final answer is", 16

    def find(self, reply: str, question: str) -> str | None:
        raise NotImplementedError

    def answer(self, reply: str) -> str | None:
        return self.find(own_turn(reply), "")

    def _answer_to(self, question: str, said: str) -> str | None:
        overridden = type(self).answer is not ProseTask.answer
        return self.answer(said) if overridden else self.find(own_turn(said), question)


class NumberTask(ProseTask, GradedTask):
    """Right if the number that the reply commits to equals the gold."""

    name = "number"

    def find(self, reply: str, question: str) -> str | None:
        return final_number(reply, question)

    def gradable(self, problem: Problem) -> bool:
        answer = self.answer(problem.gold)
        return answer is not None and (answer == problem.gold or self.grader.grade([answer], [problem])[0])


class ChoiceTask(ProseTask, GradedTask):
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
