"""Whether a task can tell right from wrong: it is tried on the golds, and on replies that must fail."""

import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lit_reason.errors import UserError
from lit_reason.records import EvalSample, Problem
from lit_reason.tasks.task import Completion, Task

# A judge costs money and a sandbox time, so the other rows are tried only if one of these has a fault.
_FIRST_ROWS = 48
_TRIES = 8  # another problem's reply can be right by chance, above all where answers are labels
_NO_ANSWER = "I do not know."
_SOURCES_OF_REPLIES = 256


@dataclass
class Findings:
    faults: dict[int, Literal["cannot pass", "cannot fail"]] = field(default_factory=dict)  # by the problem's index
    doubt: str | None = None  # why no score of this task can be trusted


@dataclass(frozen=True)
class _Reply:
    text: str
    answer: str | None


@dataclass
class Probe:
    """Of one set. `rows` are the model's replies to `problems`, as the task graded them."""

    task: Task
    problems: Sequence[Problem]
    rows: Sequence[EvalSample]
    progress: tuple[int, int] = (0, 0)  # as in `Completion`
    folder: Path | None = None

    def __post_init__(self) -> None:
        self._right: dict[int, list[EvalSample]] = defaultdict(list)
        for row in self.rows:
            if row.correct:
                self._right[row.problem].append(row)
        self._failed = {row.problem for row in self.rows if row.scored and row.answer is not None and not row.correct}
        self._order = random.Random(0).sample(range(len(self.problems)), len(self.problems))
        # Each gold, or else each answer, once: a rare label must be among them.
        distinct = {self._meaning(own[0]): own[0] for index in self._order if (own := self._right.get(index))}
        self._others = list(distinct.values())[:_SOURCES_OF_REPLIES]
        self._refused: list[EvalSample] = []  # those of them that some problem did not accept

    def run(self) -> Findings:
        found = Findings()
        if self.task.checks_form:
            return found
        usable = []
        for index in self._order:
            if index in self._right or self.task.gradable(self.problems[index]):
                usable.append(index)
            else:
                found.faults[index] = "cannot pass"
        first, rest = usable[:_FIRST_ROWS], usable[_FIRST_ROWS:]
        if failing := self._failing_golds(first):
            failing += self._without_passing_gold([index for index in rest if index not in self._right])
        found.faults |= dict.fromkeys(failing, "cannot pass")
        fooled, always = self._accepting_wrong_replies(first)
        if len(fooled) > len(first) / 2:
            found.doubt = (
                f"The task {self.task.name} cannot tell right from wrong: it passed another problem's reply, or an "
                f"empty one, on {len(fooled)} of the {len(first)} problems tried. Make its scoring stricter."
            )
        elif always := always - self._failed:
            always |= self._accepting_wrong_replies([index for index in rest if index not in self._failed])[1]
            found.faults |= dict.fromkeys(always, "cannot fail")
        return found

    def _failing_golds(self, indices: list[int]) -> list[int]:
        """None of them if the golds of solved problems fail too: then a gold is just not written as a reply is."""
        unsolved = [index for index in indices if index not in self._right]
        if not (failing := self._without_passing_gold(unsolved)):
            return []
        solved = [index for index in self._right if self.problems[index].gold][: _FIRST_ROWS // 4]
        return failing if len(self._without_passing_gold(solved)) < len(solved) / 2 else []

    def _without_passing_gold(self, indices: list[int]) -> list[int]:
        waiting = [index for index in indices if self.problems[index].gold]
        for form in ("{}", "\\boxed{{{}}}"):
            golds = {index: self._read(form.format(self.problems[index].gold), index) for index in waiting}
            with suppress(UserError):  # a function may give no number for a text in another format
                passed = self._passing({index: gold for index, gold in golds.items() if gold.answer is not None})
                waiting = [index for index in waiting if index not in passed]
        return waiting

    def _accepting_wrong_replies(self, indices: list[int]) -> tuple[set[int], set[int]]:
        """The problems that passed a reply which is surely wrong, and those that passed whatever was tried."""
        empty = set()
        with suppress(UserError):  # a function may give no number for an empty reply
            empty = self._passing(dict.fromkeys(indices, _Reply("", "")))
        fooled, waiting = set(empty), set(indices) - empty
        tried: dict[int, list[EvalSample]] = defaultdict(list)
        for attempt in range(_TRIES):
            others = {index: other for index in sorted(waiting) if (other := self._other_reply(index, tried[index]))}
            replies = {index: _Reply(other.response, other.answer) for index, other in others.items()}
            if not attempt:
                replies |= {index: self._read(_NO_ANSWER, index) for index in sorted(waiting - others.keys())}
            passed = self._passing(replies)
            for index, other in others.items():
                tried[index].append(other)
                if index not in passed and other not in self._refused:
                    self._refused.append(other)
            if not attempt:
                fooled |= {index for index in passed if self.problems[index].gold}
            waiting -= replies.keys() - passed
        return fooled | waiting, empty | waiting

    def _other_reply(self, index: int, tried: list[EvalSample]) -> EvalSample | None:
        """A reply that was right for a problem with another gold. After the first, one that has failed before."""
        gold = self.problems[index].gold.strip().casefold()
        own = {gold, *map(self._meaning, self._right.get(index, ()))}
        # Where golds are the texts of options, replies to two problems can pick the same letter.
        known = {row.answer for row in (*self._right.get(index, ()), *tried)}
        start = index % max(len(self._others), 1)
        in_turn = [*(self._refused if tried else ()), *self._others[start:], *self._others[:start]]
        return next((row for row in in_turn if self._meaning(row) not in own and row.answer not in known), None)

    @staticmethod
    def _meaning(row: EvalSample) -> str:
        return (row.gold or row.answer or "").strip().casefold()

    def _read(self, text: str, index: int) -> _Reply:
        (piece,), _ = self.task.read(text, 1, questions=[self.problems[index].question])
        return _Reply(piece.text, piece.answer)

    def _passing(self, replies: dict[int, _Reply]) -> set[int]:
        run = *self.progress, self.folder
        completions = [
            Completion(self.problems[index], reply.text, reply.answer, [0] * len(reply.text.split()), *run)
            for index, reply in replies.items()
        ]
        try:
            correct = self.task.grade(completions)[1] if completions else []
        except UserError as error:
            if not error.__cause__:  # such as a judge that is down: the evaluation stays unfinished
                raise
            # The user's code has raised. It does not pass that reply, but it may pass the others.
            correct = [len(replies) > 1 and bool(self._passing({index: replies[index]})) for index in replies]
        return {index for index, right in zip(replies, correct, strict=True) if right}
