"""How a trained model stands against the best free alternative at equal tokens."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.choosing import among, apart, at_equal_tokens, choosing_half
from lit_reason.analysis.frontier import Point
from lit_reason.analysis.intervals import Bootstrap, Estimate
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import linked
from lit_reason.analysis.wording import counted, measure_of, points, relative

DOES_AS_WELL = ("behind", "level", "dearer")  # the standings in which training has not paid


@dataclass(frozen=True)
class Standing:
    alternative: dict[str, float]  # one or two names, each with its share of the requests
    standing: str  # ahead, behind, level, cheaper than any, or dearer than one that is as accurate
    problems: int  # that it is judged on
    accuracy_change: Estimate  # trained - alternative
    token_ratio: Estimate  # trained / alternative
    measure: str = "accuracy"

    def __str__(self) -> str:
        shares = [f"{name} ({share:.0%})" for name, share in self.alternative.items()]
        name = f"a mix of {' and '.join(shares)}" if len(shares) > 1 else next(iter(self.alternative))
        words = {"ahead": "is ahead of", "behind": "is behind", "level": "is not clearly ahead of or behind"}
        claim = "No free alternative spends as few tokens as the trained model. Against the cheapest"
        if self.standing == "dearer":
            better = "more accurate" if self.measure == "accuracy" else f"higher in {self.measure}"
            claim = f"The trained model is not clearly {better} than a free alternative that spends fewer tokens"
        elif self.standing in words:
            claim = f"At equal tokens, the trained model {words[self.standing]} the best free alternative"
        return (
            f"{claim}, {name}: {self.measure} {points(self.accuracy_change)}, tokens {relative(self.token_ratio)}, "
            f"on the {counted(self.problems, 'problem')} that were not used to choose it."
        )


def standing(trained: Point, free: Sequence[Point], half: Collection[str] = ()) -> Standing | None:
    """The alternative is chosen on one half of the problems: `half`, if the trained model was itself chosen on that.

    None if no scored problem is left to judge on.
    """
    choosing = among(free[0].scores, half or choosing_half(free[0].scores))
    if not choosing.any():
        return None
    mix = at_equal_tokens(free, choosing, trained.scores.tokens[choosing].mean())
    blocks = functools.reduce(linked, [each.scores.blocks() for each, _ in mix], trained.scores.blocks())
    if not mix or not (rest := apart(blocks, choosing)).any():
        return None
    accuracy = np.sum([share * each.scores.accuracy[rest] for each, share in mix], 0)
    tokens = np.sum([share * each.scores.tokens[rest] for each, share in mix], 0)
    bootstrap, own = Bootstrap(blocks[rest], trained.scores.set_name[rest]), trained.scores[rest]
    change, ratio = bootstrap.share_change(own.accuracy - accuracy), bootstrap.ratio(own.tokens, tokens)
    if math.isnan(change.value):
        return None
    is_cheapest = own.tokens.mean() < min(each.scores.tokens[rest].mean() for each in free)
    outcome = _outcome(change, ratio, is_cheapest, is_mix=len(mix) > 1)
    shares = {each.name: share for each, share in mix}
    return Standing(shares, outcome, int(rest.sum()), change, ratio, measure_of(trained.evaluation.settings.task))


def standing_against(rival: Point, trained: Point) -> Standing:
    """On a test set that had no part in choosing either."""
    change, ratio = Pairs(rival.scores, trained.scores).changes()
    outcome = _outcome(change, ratio, is_cheapest=True, is_mix=False)
    measure = measure_of(trained.evaluation.settings.task)
    return Standing({rival.name: 1.0}, outcome, len(trained.scores), change, ratio, measure)


def _outcome(change: Estimate, ratio: Estimate, is_cheapest: bool, is_mix: bool) -> str:
    if change.low > 0:
        return "ahead"
    if is_cheapest and ratio.high < 1:
        return "cheaper"
    if change.high < 0:
        return "behind"
    return "dearer" if ratio.low > 1 and not is_mix else "level"
