"""The one free alternative that is put on the test set, and how the trained model stands against it."""

from collections.abc import Mapping

from lit_reason.analysis.baselines import flags_of
from lit_reason.analysis.choosing import has_collapsed, is_within, likeliest_rival
from lit_reason.analysis.comparison import compare
from lit_reason.analysis.episodes import DEFAULT_PRICES, why_costlier
from lit_reason.analysis.frontier import Point, shared_points
from lit_reason.analysis.names import plainly
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.standing import DOES_AS_WELL, standing_against
from lit_reason.analysis.verdict import Outcome
from lit_reason.analysis.wording import counted, measure_of, points, relative
from lit_reason.storage.evaluation import Evaluation


def choose_rival(free: Mapping[str, Evaluation], trained_tokens: float, margin: float) -> str | None:
    """The likeliest to do as well as training, by the validation set alone. None if no alternative could."""
    base, *others = shared_points(free, {})
    rival = likeliest_rival(base, others, trained_tokens, margin)
    return rival.name if rival else None


def cheapest_share(free: Mapping[str, Evaluation], margin: float) -> float:
    """The share of the starting model's tokens that the rival takes, however short the trained model gets."""
    if not (name := choose_rival(free, 0, margin)):
        return 0.0
    base, rival = shared_points({"base": free["base"], name: free[name]}, {})
    return rival.tokens.value / base.tokens.value


def untested_rival(free: Mapping[str, Evaluation], margin: float) -> str | None:
    """For a run that puts nothing on the test set: the alternative that its user could try in place of training."""
    if not (name := choose_rival(free, 0, margin)):
        return None
    base, rival = plainly(shared_points({"base": free["base"], name: free[name]}, {}))
    change, tokens = Pairs(base.scores, rival.scores).changes()
    return (
        f"The most promising free alternative is {rival.name} ({flags_of(rival, base)}). On the validation set: "
        f"{_measure(base)} {points(change)}, tokens {relative(tokens)}. Confirm that on other problems."
    )


def _measure(point: Point) -> str:
    return measure_of(point.evaluation.settings.task)


def why_no_rival(base: Point, *others: Point) -> str:
    """The points are those of the validation set."""
    cheaper = (each for each in others if not why_costlier(Pairs(base.scores, each.scores), DEFAULT_PRICES))
    if not (saving := [each for each in cheaper if each.tokens.value < base.tokens.value]):
        return "No free alternative that was tried saves any tokens." if others else "No free alternative was measured."
    best = max(saving, key=lambda each: each.accuracy.value)
    return (
        f"No free alternative that was tried saves tokens and keeps {_measure(base)}. On the validation set the "
        f"nearest, {best.name}, scored {best.accuracy.value:.0%}, and the starting model {base.accuracy.value:.0%}."
    )


def against_rival(base: Point, rival: Point, trained: Point, margin: float) -> str:
    """The points are those of the test set. To beat a rival that has itself failed is no merit."""
    standing = standing_against(rival, trained)
    accuracy, tokens = standing.accuracy_change, standing.token_ratio
    own = compare(base.evaluation, rival.evaluation, margin).verdict
    name = f"{rival.name} ({flags_of(rival, base)})"
    figures = f"{_measure(base)} {points(accuracy)}, tokens {relative(tokens)}"
    own_figures = f"{_measure(base)} {points(own.accuracy_change)}, tokens {relative(own.token_ratio)}"
    if standing.standing in DOES_AS_WELL:
        return (
            f"A free alternative does as well as training, as far as {counted(standing.problems, 'problem')} can "
            f"tell: {name}. The trained model against it: {figures}. The alternative against the starting model: "
            f"{own_figures}, a saving that is {'shown' if own.outcome is Outcome.SHOWN else 'not shown'}."
        )
    if has_collapsed(base, rival) or not is_within(own.accuracy_change.value, margin):
        return (
            f"The most promising free alternative, {name}, did not keep {_measure(base)} on the test set. "
            f"Against the starting model: {own_figures}."
        )
    if standing.standing == "ahead":
        better = f"has a higher {_measure(base)}"
        but = ", but spends more tokens" if tokens.low > 1 else ""
    else:
        better = "spends fewer tokens"
        but = f", but has a lower {_measure(base)}" if accuracy.high < 0 else ""
    return f"The trained model {better} than the best free alternative, {name}{but}: {figures}."
