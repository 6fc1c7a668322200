"""The `number`, `choice` and `exact` tasks."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lit_reason.grading.choices import written_options
from lit_reason.grading.claims import marked_answer
from lit_reason.grading.final_number import final_number
from lit_reason.grading.picks import picked_letters
from lit_reason.grading.prose import own_turn, stated_answer
from lit_reason.records import Problem
from lit_reason.tasks.packing import cut
from lit_reason.tasks.task import Completion, Task


class GradedTask(Task):
    """A task whose answers the maths grader compares with the gold."""

    golds = "final"

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        return self.grader.grade([each.answer for each in completions], [each.problem for each in completions])

    def gradable(self, problem: Problem) -> bool:
        return self.grader.gradable(problem)


class ProseTask(Task):
    """A task that finds the answer that a reply in prose commits to."""

    reader_version = 2
    answer_opening = "The final answer is"
    answer_tokens = 16

    def find(self, reply: str, question: str) -> str | None:
        raise NotImplementedError

    def answer(self, reply: str) -> str | None:
        return self.find(own_turn(reply), "")

    def _answer_in(self, said: str, question: str, finished: bool) -> str | None:
        if finished and type(self).answer is ProseTask.answer:  # a subclass's own `answer` comes first
            return self.find(own_turn(said), question)
        return super()._answer_in(said, question, finished)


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

    def find(self, reply: str, question: str) -> str | None:
        letters = picked_letters(reply, written_options(question))
        if letters is None:
            return stated_answer(reply) or reply.strip().rpartition("\n")[2].strip(" *") or None
        return ", ".join(letters) or None


class ExactTask(Task):
    """Right if the reply, or the answer that it marks, is the gold, but for the spaces around it."""

    name = "exact"
    golds = "whole"
    reader_version = 2

    def answer(self, reply: str) -> str | None:
        return marked_answer(reply) or reply

    def score(self, answer: str, problem: Problem) -> float:
        if problem.gold in ("true", "false"):  # a boolean, which Python writes with a capital
            answer = answer.lower()
        return float(unicodedata.normalize("NFC", answer) == unicodedata.normalize("NFC", problem.gold))

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        return super().score_all(
            [_unmarked(each) if marked_answer(each.problem.gold) else each for each in completions]
        )


def _unmarked(completion: Completion) -> Completion:
    """A gold that has a mark of its own is compared with the whole reply."""
    ((_, said, _),) = cut(completion.text, 1, True, False)
    return completion if completion.answer is None else replace(completion, answer=said)
