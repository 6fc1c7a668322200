"""How a trained model stands against the best free alternative at equal tokens."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.frontier import Point, frontier
from lit_reason.analysis.halves import among, apart, choosing_half
from lit_reason.analysis.intervals import Bootstrap, Estimate
from lit_reason.analysis.scores import known_mean, linked
from lit_reason.analysis.wording import counted, points, relative


@dataclass(frozen=True)
class Standing:
    alternative: dict[str, float]  # one or two names, each with its share of the requests
    standing: str  # ahead, behind, level, cheaper than any, or dearer than one that is as accurate
    problems: int  # that it is judged on
    accuracy_change: Estimate  # trained - alternative
    token_ratio: Estimate  # trained / alternative

    def __str__(self) -> str:
        shares = [f"{name} ({share:.0%})" for name, share in self.alternative.items()]
        name = f"a mix of {' and '.join(shares)}" if len(shares) > 1 else next(iter(self.alternative))
        words = {"ahead": "is ahead of", "behind": "is behind", "level": "is not clearly ahead of or behind"}
        claim = "No free alternative spends as few tokens as the trained model. Against the cheapest"
        if self.standing == "dearer":
            claim = "The trained model is not clearly more accurate than a free alternative that spends fewer tokens"
        elif self.standing in words:
            claim = f"At equal tokens, the trained model {words[self.standing]} the best free alternative"
        return (
            f"{claim}, {name}: accuracy {points(self.accuracy_change)}, tokens {relative(self.token_ratio)}, on the "
            f"{counted(self.problems, 'problem')} that were not used to choose it."
        )


def standing(trained: Point, free: Sequence[Point], half: Collection[str] = ()) -> Standing | None:
    """The alternative is chosen on one half of the problems: `half`, if the trained model was itself chosen on that.

    None if no scored problem is left to judge on.
    """
    choosing = among(free[0].scores, half or choosing_half(free[0].scores))
    if not choosing.any():
        return None
    mix = _at_equal_tokens(free, choosing, trained.scores.tokens[choosing].mean())
    blocks = functools.reduce(linked, [each.scores.blocks() for each, _ in mix], trained.scores.blocks())
    if not mix or not (rest := apart(blocks, choosing)).any():
        return None
    accuracy = np.sum([share * each.scores.accuracy[rest] for each, share in mix], 0)
    tokens = np.sum([share * each.scores.tokens[rest] for each, share in mix], 0)
    bootstrap, own = Bootstrap(blocks[rest], trained.scores.set_name[rest]), trained.scores[rest]
    change, ratio = bootstrap.share_change(own.accuracy - accuracy), bootstrap.ratio(own.tokens, tokens)
    if math.isnan(change.value):
        return None
    outcome = "ahead" if change.low > 0 else "behind" if change.high < 0 else "level"
    cheapest = min(each.scores.tokens[rest].mean() for each in free)
    if outcome != "ahead" and ratio.high < 1 and own.tokens.mean() < cheapest:
        outcome = "cheaper"
    elif outcome == "level" and len(mix) == 1 and ratio.low > 1:
        outcome = "dearer"
    return Standing({each.name: share for each, share in mix}, outcome, int(rest.sum()), change, ratio)


def _at_equal_tokens(free: Sequence[Point], choosing: np.ndarray, spent: float) -> list[tuple[Point, float]]:
    """The place on the frontier that spends as much: between two alternatives, each serves a share of the requests."""
    tokens = [float(each.scores.tokens[choosing].mean()) for each in free]
    best = frontier(tokens, [float(known_mean(each.scores.accuracy[choosing])) for each in free])
    if not best:
        return []
    place = round(float(np.interp(spent, [tokens[index] for index in best], range(len(best)))), 2)
    shares = {best[math.floor(place)]: round(1 - place % 1, 2)} | {best[math.ceil(place)]: round(place % 1, 2) or 1.0}
    return [(free[index], share) for index, share in shares.items()]
