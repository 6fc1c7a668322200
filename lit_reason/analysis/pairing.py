"""Two evaluations side by side, problem by problem."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.intervals import Bootstrap
from lit_reason.analysis.scores import Scores
from lit_reason.errors import UserError


class NothingShared(UserError):
    """The evaluations have no problem in common."""


@dataclass(frozen=True)
class Pairs:
    """The problems that two evaluations share, in one order."""

    base: Scores
    tuned: Scores

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, chosen: np.ndarray) -> Pairs:
        return Pairs(self.base[chosen], self.tuned[chosen])

    @property
    def accuracy_change(self) -> np.ndarray:
        return self.tuned.accuracy - self.base.accuracy

    def by_set(self) -> dict[str, Pairs]:
        return {name: self[self.base.set_name == name] for name in dict.fromkeys(self.base.set_name)}

    def blocks(self) -> np.ndarray:
        """Number the smallest sets of problems that split no prompt on either side: these are independent."""
        parent = {prompt: prompt for prompt in self.base.prompt.tolist()}

        def root(prompt: int) -> int:
            while parent[prompt] != prompt:
                parent[prompt] = parent[parent[prompt]]
                prompt = parent[prompt]
            return prompt

        met: dict[int, int] = {}  # a base prompt that each tuned prompt overlaps
        for base, tuned in zip(self.base.prompt.tolist(), self.tuned.prompt.tolist(), strict=True):
            parent[root(base)] = root(met.setdefault(tuned, base))
        return np.array([root(prompt) for prompt in self.base.prompt.tolist()])

    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.blocks(), self.base.set_name)


def pair(base: Scores, tuned: Scores) -> Pairs:
    """Match problems by question and gold, so that a reordered or renamed file still pairs up."""
    partners: dict[int, int] = {}
    for same_set in (True, False):
        taken, waiting = set(partners.values()), defaultdict[tuple[str, ...], deque[int]](deque)
        for index, key in enumerate(_keys(tuned, same_set)):
            if index not in taken:
                waiting[key].append(index)
        for index, key in enumerate(_keys(base, same_set)):
            if index not in partners and waiting[key]:
                partners[index] = waiting[key].popleft()
    if not partners:
        raise NothingShared("the evaluations share no question and gold: evaluate both on the same --data.val")
    base_order, tuned_order = np.array(sorted(partners.items())).T
    return Pairs(base[base_order], tuned[tuned_order])


def _keys(scores: Scores, with_set: bool) -> list[tuple[str, ...]]:
    rows = zip(scores.set_name, scores.rows[:, 0], strict=True)
    return [(name if with_set else "", " ".join(row.question.split()), row.gold.strip()) for name, row in rows]
