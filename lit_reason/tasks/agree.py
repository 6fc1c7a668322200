"""The `agree` task: there are no golds, so a reply is right if it does what the starting model did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_reason.errors import require
from lit_reason.records import Problem
from lit_reason.tasks.gists import Gist, gist_of, is_maths, split_mark
from lit_reason.tasks.judge import JudgeTask
from lit_reason.tasks.task import Audit, Completion, Task

PROSE_SET = "prose_replies"
_SHORTEST_PROSE = 1 / 3  # of the reference's length


@dataclass(kw_only=True, eq=False)
class AgreeTask(JudgeTask):
    """Right if it has the reference's tool calls, JSON or short answer. Only a judge can score prose.

    Args:
        reference: The model whose majority is the reference where no reply was logged. By default the run's.
        samples: How many replies that majority is taken from.
    """

    reference: str | None = None
    samples: int = 5

    name = "agree"
    rules = ""  # it reads no column but the gold

    def __post_init__(self) -> None:
        super().__post_init__()
        require(type(self.samples) is int and self.samples >= 1, "--task.args.samples must be 1 or more")

    @property
    def description(self) -> str:
        parts = [f"judge {self.model}"] if self.model else []
        parts += [f"rubric={self.rubric!r}"] if self.rubric else []
        parts += [f"majority of {self.samples} from {self.reference}"] if self.reference else []
        return f"{self.name}({', '.join(parts)})" if parts else self.name

    def can_score(self, reference: Gist) -> bool:
        return reference.kind != "prose" or bool(self.url and reference.text)

    def criteria(self, problem: Problem) -> dict[str, float] | None:
        return super().criteria(replace(problem, row={}))

    def gradable(self, problem: Problem) -> bool:
        return self.can_score(gist_of(problem.gold, problem))

    def check(self, problems: Sequence[Problem]) -> None:
        if self.url:
            self._connected()

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        scores: dict[int, Any] = {}
        for_judge: dict[int, Completion] = {}
        for index, each in enumerate(completions):
            reference = gist_of(each.problem.gold, each.problem)
            # A gold is itself a gist's text, so the reply is read twice too. Then equal replies always agree.
            gist = gist_of(gist_of(each.answer or "", each.problem).text, each.problem)
            if not self.can_score(reference):
                scores[index] = None
            elif not each.answer:
                scores[index] = 0.0
            elif reference.kind == "prose" and gist.kind != "tool call":
                for_judge[index] = each
            else:
                scores[index] = float(self._agrees(gist, reference, each.problem))
        if for_judge:
            scores |= zip(for_judge, super().score_all(list(for_judge.values())), strict=True)
        return [scores[index] for index in range(len(completions))]

    def audit(self, problems: Sequence[Problem], replies: Sequence[tuple[str, Problem]]) -> Audit | None:
        prose = [problem for problem in problems if problem.row.get("kind") == "prose"]
        return super().audit(prose, [pair for pair in replies if pair[1] in prose]) if prose else None

    def _agrees(self, gist: Gist, reference: Gist, problem: Problem) -> bool:
        if gist.kind != reference.kind:
            return False
        if gist.key == reference.key:
            return True
        mark, answer = split_mark(gist.text)
        wanted_mark, gold = split_mark(reference.text)
        if gist.kind != "short answer" or mark != wanted_mark:
            return False
        return is_maths(answer) and is_maths(gold) and self.grader.grade([answer], [replace(problem, gold=gold)])[0]


class StillProseTask(Task):
    """With no judge, this much can be checked of prose: that no tool call or far shorter reply has replaced it."""

    name = PROSE_SET
    checks_form = True

    def score(self, answer: str, problem: Problem) -> float:
        is_long_enough = len(answer) >= _SHORTEST_PROSE * len(problem.gold)
        return float(is_long_enough and gist_of(answer, problem).kind != "tool call")
