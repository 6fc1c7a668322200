"""The one free alternative that is put on the judging set, and how the trained model stands against it."""

from collections.abc import Mapping

from lit_reason.analysis.frontier import Point, changes, shared_points
from lit_reason.analysis.standing import Standing
from lit_reason.storage.evaluation import Evaluation

DOES_AS_WELL = ("behind", "level", "dearer")
_ABOUT_AS_CHEAP = 1.2  # times the trained model's tokens


def choose_rival(free: Mapping[str, Evaluation], trained_tokens: float, margin: float) -> str | None:
    """The likeliest to do as well as training, by the choosing set alone. None if no alternative saves a token."""
    base, *others = shared_points(free, {})
    saving = [each for each in others if each.tokens.value < base.tokens.value]
    accurate = [each for each in saving if each.accuracy.value >= base.accuracy.value - margin - 1e-12]
    cheap = [each for each in accurate or saving if each.tokens.value <= _ABOUT_AS_CHEAP * trained_tokens]
    if accurate and not cheap:
        return min(accurate, key=lambda each: each.tokens.value).name
    best = max(cheap or saving, key=lambda each: (each.accuracy.value, -each.tokens.value), default=None)
    return best.name if best else None


def standing_against(rival: Point, trained: Point) -> Standing:
    """On the whole judging set, which had no part in choosing either. The words are those of `compare --json`."""
    accuracy, tokens = changes(rival, trained)
    if accuracy.low > 0:
        outcome = "ahead"
    elif tokens.high < 1:
        outcome = "cheaper"
    else:
        outcome = "behind" if accuracy.high < 0 else "dearer" if tokens.low > 1 else "level"
    return Standing({rival.name: 1.0}, outcome, len(trained.scores), accuracy, tokens)
