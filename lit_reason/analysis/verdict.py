"""Whether paired results show fewer tokens at an accuracy within the margin."""

import math
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from lit_reason.analysis.intervals import MIN_PROMPTS, NORMAL_QUANTILE, WORST_CASE_TAIL, Estimate
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores, known_mean
from lit_reason.analysis.wording import counted, margin_points, margin_words, token_words
from lit_reason.errors import require

DEFAULT_MARGIN = 0.02
_NEAR_CHANCE = 0.05  # of the way from guessing to being always right
_POWER = (NORMAL_QUANTILE + 0.84) ** 2  # a limit is cleared four times in five if distance ** 2 > this * variance
_UNSEEN = -math.log(WORST_CASE_TAIL)  # n prompts without a loss rule out a rate of this / n
_SUPPOSED_SAVING = 0.1  # what to plan for when the set measured none, but cannot rule this out


class Outcome(Enum):
    """The values are exit codes."""

    SHOWN = 0
    WORSE = 3
    INCONCLUSIVE = 4


_OPENINGS = {Outcome.SHOWN: "Saving shown", Outcome.WORSE: "Worse", Outcome.INCONCLUSIVE: "Inconclusive"}


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reasons: list[str]  # the first names the outcome, and can stand alone
    accuracy_change: Estimate  # tuned - base
    token_ratio: Estimate  # tuned / base
    problems_needed: int | None = None


def check_margin(margin: float) -> None:
    require(0 <= margin < 1, f"the margin is {margin:g}, but must be a share from 0 to below 1: 0.02 is two points")


def judge(pairs: Pairs, margin: float) -> Verdict:
    """Shown needs both claims to be shown, so their errors do not add up."""
    check_margin(margin)
    bootstrap = pairs.bootstrap()
    accuracy = bootstrap.share_change(pairs.accuracy_change)
    tokens = bootstrap.ratio(pairs.tuned.tokens, pairs.base.tokens)
    evidence, caveats = _evidence(pairs)

    def verdict(outcome: Outcome, finding: str, *advice: str, needed: int | None = None) -> Verdict:
        return Verdict(outcome, [f"{_OPENINGS[outcome]}: {finding}.", *caveats, *advice], accuracy, tokens, needed)

    if math.isnan(accuracy.value):
        cure = "Find out why the task gives these replies no score, and evaluate again."
        return verdict(Outcome.INCONCLUSIVE, "no problem was scored on both sides", cure)
    if not len(evidence):
        cure = "Run `lit-reason check` to see how the replies are read, and then evaluate again."
        return verdict(Outcome.INCONCLUSIVE, "neither side does better than guessing, so no saving counts", cure)
    faults = []
    if accuracy.high < -margin:
        faults.append(f"accuracy fell by {-100 * accuracy.value:.1f} points, which is beyond {margin_words(margin)}")
    if tokens.low > 1:
        faults.append(f"it spends {token_words(tokens.value)}")
    if faults:
        return verdict(Outcome.WORSE, ", and ".join(faults))

    # Both claims must hold for all the problems, and also for those that are evidence.
    strict, changes = evidence.bootstrap(), evidence.worst_accuracy_change
    lowest = min(accuracy.low, strict.share_change(changes).low, strict.worst_share_change(changes))
    saves = max(tokens.high, strict.ratio(evidence.tuned.tokens, evidence.base.tokens).high) < 1
    spent = token_words(tokens.value) if saves else "a saving in tokens is not shown"
    spent += ", and" if saves == (lowest > -margin) else ", but"
    advice = []
    if lowest > -margin:
        held = f"{100 * accuracy.value:.1f} points higher" if lowest > 0 else f"within {margin_points(margin)}"
        finding = f"{spent} accuracy is {held}"
        if saves:
            return verdict(Outcome.SHOWN, finding)
    elif (evidence.base.scored != evidence.tuned.scored).any():
        finding = f"{spent} samples that only one side left unscored may hide a loss of {-100 * lowest:.1f} points"
        return verdict(Outcome.INCONCLUSIVE, finding, "To settle it, have the task score those samples too.")
    else:
        unseen = accuracy.low > -margin  # the interval alone would have passed
        loss = -100 * (lowest if unseen else accuracy.low)
        finding = f"{spent} accuracy may be {loss:z.1f} points lower, and the margin is {margin_points(margin)}"
        advice += ["So few problems can miss a rare failure."] if unseen else []
    needed, cure = _problems_needed(evidence, accuracy, tokens, margin)
    return verdict(Outcome.INCONCLUSIVE, finding, *advice, cure, needed=needed)


def overruled(verdict: Verdict, finding: str, cure: str) -> Verdict:
    """The same figures, where something other than the model may explain them."""
    reasons = [f"{_OPENINGS[Outcome.INCONCLUSIVE]}: {finding}.", cure]
    return replace(verdict, outcome=Outcome.INCONCLUSIVE, reasons=reasons, problems_needed=None)


def _evidence(pairs: Pairs) -> tuple[Pairs, list[str]]:
    """The problems that could show a loss of accuracy, each once, and why others are not among them."""
    useful, caveats = ~np.isnan(pairs.worst_accuracy_change), []
    for name, part in pairs.by_set().items():
        if is_guessing(part.tuned) and is_guessing(part.base):
            useful &= pairs.base.set_name != name
            chance = part.base.chance.mean()
            level = f"no better than chance ({chance:.0%})" if chance > _NEAR_CHANCE else "at or near zero accuracy"
            caveats.append(f"On {name}, both sides are {level}: the task or the golds are probably misread.")
    if (distinct := len(pairs.distinct())) < len(pairs):
        caveats.append(f"Copies count as one problem, so these {len(pairs):,} problems count as {distinct:,}.")
    return pairs[useful].distinct(), caveats


def is_guessing(scores: Scores) -> bool:
    chance = known_mean(np.where(scores.scored, scores.chance, np.nan))
    if known_mean(scores.accuracy) <= chance + _NEAR_CHANCE * (1 - chance):
        return True
    return bool(chance > 0 and scores.bootstrap().share(scores.accuracy).low <= chance)


def _problems_needed(pairs: Pairs, accuracy: Estimate, tokens: Estimate, margin: float) -> tuple[int | None, str]:
    bootstrap, saving, room, premises = pairs.bootstrap(), 1 - tokens.value, accuracy.value + margin, []
    if not saving > 0:
        if not math.isfinite(saving) or tokens.low > 1 - _SUPPOSED_SAVING:
            return None, "No saving was measured, so more problems are unlikely to show one."
        saving = _SUPPOSED_SAVING
        premises.append(f"the true saving is {saving:.0%}")
    if room <= margin / 4:  # so near the margin, the number would be huge and mean nothing
        room = margin
        premises.append("accuracy is really unchanged")
    if not room:
        return None, "With a margin of 0, only a rise in accuracy can pass. To settle it, allow a margin."
    premise = " and ".join(premises) or "the measured changes hold"
    prompts = bootstrap.prompts
    for_accuracy = _POWER * prompts * bootstrap.variance(pairs.worst_accuracy_change) / room**2 + _UNSEEN / room
    for_tokens = _POWER * prompts * bootstrap.variance(pairs.tuned.tokens, pairs.base.tokens) / saving**2
    needed = math.ceil(max(for_accuracy, for_tokens, MIN_PROMPTS, 1.2 * prompts) * len(pairs) / prompts)
    unit = 10 ** max(len(str(needed)) - 2, 0)
    needed = math.ceil(needed / unit) * unit
    return needed, f"About {counted(needed, 'problem')} would settle it, if {premise}. It was judged on {len(pairs):,}."
