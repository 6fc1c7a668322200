"""Two evaluations side by side, problem by problem."""

from collections import defaultdict, deque
from dataclasses import dataclass, replace

import numpy as np

from lit_reason.analysis.intervals import Bootstrap, Estimate
from lit_reason.analysis.scores import Scores, linked
from lit_reason.errors import UserError


class Unpaired(UserError):
    """Two evaluations have no problem to be compared on."""


@dataclass(frozen=True)
class Pairs:
    """The problems that two evaluations share, in one order."""

    base: Scores
    tuned: Scores

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(self.base[chosen], self.tuned[chosen])

    @property
    def accuracy_change(self) -> np.ndarray:
        return self.tuned.accuracy - self.base.accuracy  # nan where a side has no scored sample

    @property
    def worst_accuracy_change(self) -> np.ndarray:
        return self.worst_case().accuracy_change  # nan where neither side has a scored sample

    @property
    def is_unevenly_scored(self) -> bool:
        return bool((self.base.scored != self.tuned.scored).any())

    def worst_case(self) -> "Pairs":
        """As if each sample that only one side left unscored had gone the base's way."""
        scored = np.maximum(self.base.scored, self.tuned.scored)
        base, tuned = (np.nan_to_num(side.accuracy) * side.scored for side in (self.base, self.tuned))
        base += scored - self.base.scored
        divisor = np.where(scored, scored, np.nan)
        return Pairs(
            replace(self.base, scored=scored, accuracy=base / divisor),
            replace(self.tuned, scored=scored, accuracy=tuned / divisor),
        )

    def by_set(self) -> dict[str, "Pairs"]:
        return {name: self[self.base.set_name == name] for name in dict.fromkeys(self.base.set_name)}

    def distinct(self) -> "Pairs":
        """Only the first copy of each problem."""
        return self[np.sort(np.unique(linked(self.base.copy, self.tuned.copy), return_index=True)[1])]

    def clusters(self) -> int:
        return len(np.unique(linked(self.base.cluster, self.tuned.cluster)))

    def faults(self) -> np.ndarray:
        """Why a problem says nothing of either model, or "". A reply that disproves a stored fault overrules it."""
        found = np.full(len(self), "", dtype=object)
        stored = np.array([[each.fault for each in side.facts] for side in (self.base, self.tuned)], dtype=object)
        passed = (self.base.accuracy > 0) | (self.tuned.accuracy > 0)
        found[(stored == "cannot fail").any(axis=0) & ~(self.accuracy_change < 0)] = "no reply can fail"
        found[(stored == "cannot pass").any(axis=0) & ~passed] = "no reply can pass"
        return found

    def blocks(self) -> np.ndarray:
        """Number the smallest sets of problems that split no prompt and part no cluster: these are independent."""
        return linked(self.base.blocks(), self.tuned.blocks())

    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.blocks(), self.base.set_name)

    def changes(self) -> tuple[Estimate, Estimate]:
        """The change in accuracy, and the ratio of tokens."""
        bootstrap = self.bootstrap()
        return bootstrap.share_change(self.accuracy_change), bootstrap.ratio(self.tuned.tokens, self.base.tokens)


def pair(base: Scores, tuned: Scores) -> Pairs:
    """Match problems by question, gold and context, so that a reordered or renamed file still pairs up."""
    # Rows from before there were tasks have no score, and did not record their context.
    with_context = all(any(row.context or row.score is not None for row in side.rows.flat) for side in (base, tuned))
    partners: dict[int, int] = {}
    for same_set in (True, False):
        taken, waiting = set(partners.values()), defaultdict[tuple[str, ...], deque[int]](deque)
        for index, key in enumerate(_keys(tuned, same_set, with_context)):
            if index not in taken:
                waiting[key].append(index)
        for index, key in enumerate(_keys(base, same_set, with_context)):
            if index not in partners and waiting[key]:
                partners[index] = waiting[key].popleft()
    if not partners:
        raise Unpaired("the evaluations share no question, gold and context: evaluate both on the same --data.val")
    base_order, tuned_order = np.array(sorted(partners.items())).T
    return Pairs(base[base_order], tuned[tuned_order])


def _keys(scores: Scores, with_set: bool, with_context: bool) -> list[tuple[str, ...]]:
    rows = zip(scores.set_name, scores.rows[:, 0], strict=True)
    return [
        (name if with_set else "", row.context if with_context else "", row.gold.strip(), *row.question.split())
        for name, row in rows
    ]
