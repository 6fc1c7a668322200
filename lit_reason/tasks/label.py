"""The `label` task: classification."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lit_reason.errors import require
from lit_reason.grading.picks import names_every_label, option_key, picked_label
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.records import Message, Problem
from lit_reason.tasks.short_answers import ProseTask

_FEW_LABELS = 20
_CURE = """list the labels, as in --task.args='{labels: ["spam", "ham"]}'"""


@dataclass(kw_only=True, eq=False)
class LabelTask(ProseTask):
    """Right if the reply gives the gold's label, and no other.

    Args:
        labels: The classes. By default they are the distinct golds of all sets.
    """

    labels: list[str] | None = None

    name = "label"
    golds = "whole"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels is not None:
            is_list = isinstance(self.labels, list | tuple) and all(type(each) in (str, int) for each in self.labels)
            require(is_list, f"each label must be text, in quotes if it is yes or no: {_CURE}")
            self.labels = _distinct(map(str, self.labels))

    def prepare(self, problems: Iterable[Problem]) -> None:
        if self.labels is not None:
            return
        golds = sorted(problem.gold for problem in problems)
        labels = _distinct(golds)
        require(
            2 <= len(labels) <= max(_FEW_LABELS, 0.9 * len(golds)),
            f"the {len(golds):,} golds have {len(labels):,} distinct values, which are no classes: "
            f"name the column of labels, or {_CURE}",
        )
        self.labels = sorted(labels, key=option_key)

    def messages(self, problem: Problem) -> list[Message]:
        """The labels follow the user's last turn, unless the chat already names them all."""
        chat = problem.messages
        if names_every_label("\n".join(str(turn.get("content")) for turn in chat), self._known_labels()):
            return chat
        request = f"Answer with one of these labels: {', '.join(self._known_labels())}."
        return PromptFormat(brief_text=request).with_brief_text(chat)

    def find(self, reply: str, question: str) -> str | None:
        return picked_label(reply, self._known_labels())

    def score(self, answer: str, problem: Problem) -> float:
        return float(option_key(answer) == option_key(problem.gold))

    def gradable(self, problem: Problem) -> bool:
        return option_key(problem.gold) in map(option_key, self._known_labels())

    def _known_labels(self) -> Sequence[str]:
        require(self.labels, f"there are no golds to take the labels from: {_CURE}")
        return self.labels or ()


def _distinct(golds: Iterable[str]) -> list[str]:
    """`Billing` and `billing` are one label, which keeps its first spelling."""
    spellings: dict[str, str] = {}
    for gold in filter(None, golds):
        spellings.setdefault(option_key(gold), gold)
    return list(spellings.values())
