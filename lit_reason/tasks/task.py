"""The base of every task."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, cast

from lit_reason.errors import require
from lit_reason.grading.grader import Grader
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.records import Episode, Golds, Message, Problem
from lit_reason.settings import init_args
from lit_reason.tasks.packing import CUT_OFF, MISSING, Piece, cut, pack
from lit_reason.tasks.scoring import call_guarded, checked_score
from lit_reason.tasks.tool_use import ToolUse


@dataclass(frozen=True)
class Completion:
    """One problem's piece of one reply, as it is scored."""

    problem: Problem
    text: str  # the whole reply with its thinking, or in a packed reply what stands under the problem's header
    answer: str | None
    tokens: Sequence[int] = ()  # -1 for each that a server only counted; empty if not even that is known
    step: int = 0  # the steps that the model has been trained for
    max_steps: int = 0
    folder: Path | None = None  # the run's, where there is one
    epoch: float = 0.0  # the passes over the training set so far
    episode: Episode | None = None  # where the model had tools. `text` and `answer` are then those of its last turn
    environment: Any = None  # as the episode left it


@dataclass(frozen=True)
class Audit:
    """What `check` learned by testing a task's scoring."""

    title: str
    table: list[list[str]]
    warnings: list[str]


@dataclass(kw_only=True, eq=False)
class Task:
    """Subclass it and override `score`. To change the prompt or the answer, override `messages` or `answer` too.

    Args:
        pass_score: The score from which a reply counts as correct.
        timeout: Seconds for one call of your own scoring code.
    """

    pass_score: float = 1.0
    timeout: float = 60.0

    golds: ClassVar[Golds] = "optional"  # how `read_problems` reads the gold column
    # Set by a built-in task that reads other columns than the gold. Scores under different rules are not compared.
    rules: ClassVar[str] = ""
    # Raised when a built-in task comes to find other answers in the same replies. Such scores are not compared either.
    reader_version: ClassVar[int] = 1
    fenced: ClassVar[bool] = False  # its answers are code blocks, and no line inside one is a problem's header
    # Under budget forcing: what is written for the model, and the most tokens that it may add. After an opening, the
    # answer is what `answer_extent` matches, by default a sentence. `{number}` stands for the problem's number.
    answer_opening: ClassVar[str] = ""
    answer_tokens: ClassVar[int] = 256
    answer_extent: ClassVar[re.Pattern[str]] = re.compile(r"\W*\w.*?(?=\.\s|\n)")  # a formula's opening line is none
    checks_form: ClassVar[bool] = False  # it scores only a reply's form, so another problem's reply may pass too
    grader = Grader()  # for the tasks that compare maths; a run puts its own here
    tool_use = cast(ToolUse | None, None)  # with it, replies are episodes
    unscored_traffic = 0.0  # of a log: the share of its requests that are not among the problems
    own_prompt = False  # set for a test set of another skill, which is asked without the run's --prompt wording

    def __post_init__(self) -> None:
        require(math.isfinite(self.pass_score), "--task.pass_score must be a finite number")
        require(0 < self.timeout < 1e8, "--task.timeout must be a number of seconds above 0")

    @property
    def name(self) -> str:
        return f"{type(self).__module__}.{type(self).__qualname__}"

    @property
    def own_settings(self) -> dict[str, Any]:
        return {
            key: value for key, value in init_args(self).items() if key not in ("function", "pass_score", "timeout")
        }

    @property
    def description(self) -> str:
        """Its name, and each of its settings that changes what is correct."""
        shown = self.own_settings | ({} if self.pass_score == 1 else {"pass_score": self.pass_score})
        if self.tool_use:
            shown |= self.tool_use.settings | {"concurrency": None}
        own = [f"{name}={value!r}" for name, value in shown.items() if value is not None]
        return f"{self.name}({', '.join(own)})" if own else self.name

    # One problem

    def messages(self, problem: Problem) -> list[Message]:
        """The chat that the model is given."""
        return problem.messages

    def answer(self, reply: str) -> str | None:
        """The answer in what the model said after its thinking. `predict` returns this."""
        return reply

    def score(self, answer: str, problem: Problem) -> float | None:
        """Any finite number, or None for a reply that cannot be scored."""
        raise NotImplementedError("override Task.score")

    def gradable(self, problem: Problem) -> bool:
        """Whether any reply could be right."""
        return True

    def prepare(self, problems: Iterable[Problem]) -> None:
        """Learn what the prompt needs from the problems of all sets, which are read only if they are looked at."""

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse data that cannot be scored. It is called before any weights are loaded."""

    def audit(self, problems: Sequence[Problem], replies: Sequence[tuple[str, Problem]]) -> Audit | None:
        """For `check`: try for a score that is not deserved. `replies` are the model's own, if any were sampled."""
        return None

    # A prompt of N problems

    def prompt(self, problems: Sequence[Problem], wording: PromptFormat) -> list[Message]:
        return wording.around(pack([self.messages(problem) for problem in problems]))

    def read(
        self,
        text: str,
        count: int,
        *,
        stopped: bool = True,
        in_think: bool = False,
        lenient: bool = False,
        questions: Sequence[str] = (),
    ) -> tuple[list[Piece], bool]:
        """Each problem's piece of a reply, and whether the reply kept the format.

        `questions`, one for each problem, help a task to tell the answer from what the reply repeats.
        """
        pieces = []
        for position, (span, said, finished) in enumerate(cut(text, count, stopped, in_think, self.fenced)):
            question = questions[position] if questions else ""
            answer = self._answer_in(said, question, finished) if said else None
            error = CUT_OFF if not finished else MISSING if answer is None else None
            pieces.append(Piece(answer, error, span, text if count == 1 else said))
        starts = [piece.span[0] for piece in pieces if piece.span and not piece.error]
        return pieces, len(starts) == count and starts == sorted(starts)

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        """Override this to score many at once. A missing answer scores 0."""
        return [
            0.0 if each.answer is None else call_guarded(self.name, self.timeout, self.score, each.answer, each.problem)
            for each in completions
        ]

    def grade(self, completions: Sequence[Completion]) -> tuple[list[float], list[bool]]:
        """Each completion's score, which is NaN where there is none, and whether it is correct."""
        results = list(self.score_all(completions))
        counts = f"{len(results)} scores for {len(completions)} replies"
        require(len(results) == len(completions), f"the task {self.name} gave {counts}: return one for each")
        graded = [checked_score(self.name, result, self.pass_score) for result in results]
        correct = [right and each.answer is not None for (_, right), each in zip(graded, completions, strict=True)]
        return [score for score, _ in graded], correct

    def _answer_in(self, said: str, question: str, finished: bool) -> str | None:
        return self.answer(said) if finished else None
