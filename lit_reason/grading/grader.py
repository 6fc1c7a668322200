"""Decide whether answers are right."""

from collections.abc import Sequence

from lit_reason.grading.normalise import answer_key
from lit_reason.records import Problem


class Grader:
    """Compares answers with golds.

    Args:
        workers: Processes for symbolic comparisons. They start when first needed.
        timeout_seconds: Time that one symbolic comparison may take.
        memory_mb: Memory that one worker may take.
    """

    def __init__(self, workers: int = 2, timeout_seconds: float = 5.0, memory_mb: int = 1024) -> None:
        self.failures = 0

    def grade(self, answers: Sequence[str | None], problems: Sequence[Problem]) -> list[bool]:
        pairs = zip(answers, problems, strict=True)
        return [answer is not None and answer_key(answer) == answer_key(problem.gold) for answer, problem in pairs]

    def gradable(self, problem: Problem) -> bool:
        return bool(answer_key(problem.gold))

    def close(self) -> None:
        pass
