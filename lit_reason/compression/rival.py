"""The one free alternative that is put on the test set, and how the trained model stands against it."""

from collections.abc import Mapping

from lit_reason.analysis.baselines import flags_of
from lit_reason.analysis.comparison import compare
from lit_reason.analysis.frontier import Point, changes, shared_points
from lit_reason.analysis.standing import Standing
from lit_reason.analysis.verdict import Outcome, is_guessing
from lit_reason.analysis.wording import counted, points, relative
from lit_reason.storage.evaluation import Evaluation

DOES_AS_WELL = ("behind", "level", "dearer")
_ABOUT_AS_CHEAP = 1.2  # times the trained model's tokens


def choose_rival(free: Mapping[str, Evaluation], trained_tokens: float, margin: float) -> str | None:
    """The likeliest to do as well as training, by the validation set alone. None if no alternative could."""
    base, *others = shared_points(free, {})
    # The validation set is small, so an alternative is out only if it is clearly beyond the margin.
    possible = [
        each
        for each in others
        if each.tokens.value < base.tokens.value and _keeps(base, each, changes(base, each)[0].high, margin)
    ]
    accurate = [each for each in possible if _keeps(base, each, each.accuracy.value - base.accuracy.value, margin)]
    cheap = [each for each in accurate or possible if each.tokens.value <= _ABOUT_AS_CHEAP * trained_tokens]
    if accurate and not cheap:
        return min(accurate, key=lambda each: each.tokens.value).name
    best = max(cheap or possible, key=lambda each: (each.accuracy.value, -each.tokens.value), default=None)
    return best.name if best else None


def cheapest_share(free: Mapping[str, Evaluation], margin: float) -> float:
    """The share of the starting model's tokens that the rival takes, however short the trained model gets."""
    if not (name := choose_rival(free, 0, margin)):
        return 0.0
    base, rival = shared_points({"base": free["base"], name: free[name]}, {})
    return rival.tokens.value / base.tokens.value


def standing_against(rival: Point, trained: Point) -> Standing:
    """On the whole test set, which had no part in choosing either. The words are those of `compare --json`."""
    accuracy, tokens = changes(rival, trained)
    if accuracy.low > 0:
        outcome = "ahead"
    elif tokens.high < 1:
        outcome = "cheaper"
    else:
        outcome = "behind" if accuracy.high < 0 else "dearer" if tokens.low > 1 else "level"
    return Standing({rival.name: 1.0}, outcome, len(trained.scores), accuracy, tokens)


def why_no_rival(base: Point, *others: Point) -> str:
    """The points are those of the validation set."""
    if not (saving := [each for each in others if each.tokens.value < base.tokens.value]):
        return "No free alternative that was tried saves any tokens." if others else "No free alternative was measured."
    best = max(saving, key=lambda each: each.accuracy.value)
    return (
        "No free alternative that was tried saves tokens and keeps accuracy. On the validation set the nearest, "
        f"{best.name}, got {best.accuracy.value:.0%} right, and the starting model {base.accuracy.value:.0%}."
    )


def against_rival(base: Point, rival: Point, trained: Point, margin: float) -> str:
    """The points are those of the test set. To beat a rival that has itself failed is no merit."""
    standing, own = standing_against(rival, trained), compare(base.evaluation, rival.evaluation, margin).verdict
    accuracy, tokens, name = standing.accuracy_change, standing.token_ratio, f"{rival.name} ({flags_of(rival, base)})"
    figures = f"accuracy {points(accuracy)}, tokens {relative(tokens)}"
    own_figures = f"accuracy {points(own.accuracy_change)}, tokens {relative(own.token_ratio)}"
    if standing.standing in DOES_AS_WELL:
        return (
            f"A free alternative does as well as training, as far as {counted(standing.problems, 'problem')} can "
            f"tell: {name}. The trained model against it: {figures}. The alternative against the starting model: "
            f"{own_figures}, a saving that is {'shown' if own.outcome is Outcome.SHOWN else 'not shown'}."
        )
    if not _keeps(base, rival, own.accuracy_change.value, margin):
        return (
            f"The most promising free alternative, {name}, did not keep accuracy on the test set. "
            f"Against the starting model: {own_figures}."
        )
    if standing.standing == "ahead":
        better, but = "is more accurate", ", but spends more tokens" * (tokens.low > 1)
    else:
        better, but = "spends fewer tokens", ", but is less accurate" * (accuracy.high < 0)
    return f"The trained model {better} than the best free alternative, {name}{but}: {figures}."


def _keeps(base: Point, other: Point, change: float, margin: float) -> bool:
    """A wide margin can reach down to zero accuracy, which is no alternative."""
    return change >= -margin - 1e-12 and (is_guessing(base.scores) or not is_guessing(other.scores))
