"""Whether a trained model holds its accuracy on the validation set.

That set is small, and it only chooses what the test set will judge. So it rejects on less evidence than a verdict.
"""

from lit_reason.analysis.choosing import is_within
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import known_mean
from lit_reason.analysis.slices import Slice, find_slices, telling_first
from lit_reason.analysis.verdict import covered
from lit_reason.analysis.wording import measure_of


def fallen_slices(pairs: Pairs, margin: float) -> list[Slice]:
    """The most telling comes first."""
    return sorted((each for each in find_slices(covered(pairs), margin) if each.is_suspect), key=telling_first)


def why_rejected(pairs: Pairs, margin: float) -> str | None:
    """None if it holds. It names no slice, as a name may quote the user's data and this may reach a model card."""
    measure = measure_of(pairs.tuned.evaluation.settings.task)
    change = float(known_mean(covered(pairs).accuracy_change))
    if not is_within(change, margin):
        return f"{measure} fell by {-100 * change:.1f} points"
    if fallen := fallen_slices(pairs, margin):
        return f"{measure} fell by {-100 * fallen[0].accuracy_change.value:.1f} points on one slice"
    return None
