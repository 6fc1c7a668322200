"""Whether paired results show fewer tokens at an accuracy within the margin, on the whole and in each slice."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np

from lit_reason.analysis.intervals import MIN_PROMPTS, Estimate, prompts_needed
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores, known_mean
from lit_reason.analysis.slices import Slice, find_slices, has_other_samples, telling_first
from lit_reason.analysis.wording import counted, margin_points, margin_words, measure_of, points, some_of, token_words
from lit_reason.errors import require

DEFAULT_MARGIN = 0.02
_NEAR_CHANCE = 0.05  # of the way from guessing to being always right
MOST_LEFT_OUT = 0.2  # of the problems: with more, a verdict on the rest would not speak for the data
_SUPPOSED_SAVING = 0.1  # what to plan for when the set measured none, but cannot rule this out
_SCORE_THEM = "To settle it, have the task score those samples too."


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
    coverage: float = 1.0  # the share of the paired problems that it speaks for
    slices: list[Slice] = field(default_factory=list)  # the harmed ones first
    doubts: list[str] = field(default_factory=list)  # they are among the reasons too
    not_checked: list[str] = field(default_factory=list)
    unscored_traffic: float = 0.0  # of a log: the share of its requests that the problems do not stand for


@dataclass(frozen=True)
class Look:
    """One of several verdicts on a growing test. Together they err no more often than a single verdict would."""

    shown: float = 1.0  # its share of the chance of a false "shown"
    worse: float = 1.0  # and of a false "worse"
    progress: float | None = None  # the share of the whole test's replies that it has, if there are several looks


ONLY_LOOK = Look()


def check_margin(margin: float) -> None:
    require(0 <= margin < 1, f"the margin is {margin:g}, but must be a share from 0 to below 1: 0.02 is two points")


def judge(
    pairs: Pairs, margin: float, columns: Collection[str] = (), others: Sequence[Pairs] = (), look: Look = ONLY_LOOK
) -> Verdict:
    """`columns` are more to slice by. `others` are test sets, which have a say in accuracy but not in tokens."""
    kept = covered(pairs)
    measure = measure_of(pairs.tuned.evaluation.settings.task)
    verdict = judge_pooled(kept, margin, measure, look)
    left_out = Counter(np.where(np.isnan(pairs.worst_accuracy_change), "got no score", pairs.faults()))
    coverage = left_out.pop("", 0) / len(pairs)
    evaluations = [side.evaluation for each in (pairs, *others) for side in (each.base, each.tuned)]
    doubts = list(dict.fromkeys(doubt for each in evaluations for doubt in each.doubts))
    test_sets = {name: part[part.faults() == ""] for each in others for name, part in each.by_set().items()}
    idle = [name for name, part in test_sets.items() if _says_nothing(part)]
    telling = [part for name, part in test_sets.items() if name not in idle]
    slices = find_slices(kept, margin, columns, telling, look.worse, look.progress)
    verdict = replace(verdict, coverage=coverage, slices=slices, not_checked=list(_not_checked(pairs, idle)))

    verdict = _unless_hidden(verdict, doubts, margin, measure)
    if verdict.outcome is Outcome.SHOWN and any(each.is_unevenly_scored for each in (kept, *test_sets.values())):
        worst = find_slices(kept.worst_case(), margin, columns, [each.worst_case() for each in test_sets.values()])
        verdict = _unless_unscored(verdict, worst)
    if verdict.outcome is Outcome.SHOWN:
        verdict = _unless_too_early(verdict, look)
    reasons = [*verdict.reasons, *doubts]
    if left_out:
        counts = ", and ".join(f"{count:,} that {why}" for why, count in left_out.items())
        reasons.append(f"The verdict covers {_share_down(coverage)} of the problems. It leaves out {counts}.")
    unscored = max(side.evaluation.checks.unscored_traffic for side in (pairs.base, pairs.tuned))
    return replace(verdict, reasons=reasons + _traffic_note(unscored), doubts=doubts, unscored_traffic=unscored)


def _traffic_note(share: float) -> list[str]:
    return [f"It does not speak for {share:.1%} of the log's requests, which were not scored."] if share else []


def _unless_hidden(verdict: Verdict, doubts: list[str], margin: float, measure: str) -> Verdict:
    """The pooled verdict stands, unless it may hide a loss."""
    if harmed := [each for each in verdict.slices if each.harmed]:
        return _with_harm(verdict, harmed, margin, measure)
    if verdict.outcome is Outcome.WORSE:
        return verdict
    if doubts:
        return overruled(verdict, "the evaluations cannot be trusted as they are")
    if verdict.coverage < 1 - MOST_LEFT_OUT and not math.isnan(verdict.accuracy_change.value):
        cure = "To settle it, correct --task or the golds of the others, or remove them."
        return overruled(verdict, f"the task can score only {_share_down(verdict.coverage)} of the problems", cure)
    if not (lost := _likeliest_harmed(verdict.slices)):
        return verdict
    finding = f"{measure} has likely fallen on {lost.name}: {points(lost.accuracy_change)}"
    if verdict.outcome is Outcome.INCONCLUSIVE:
        return replace(verdict, reasons=[*verdict.reasons, f"Also, {finding}."])
    size = len(lost.members)
    wanted = counted(_rounded_up(size * lost.growth_needed), "such problem")
    cure = f"About {wanted} would settle it, if that loss is real. It was judged on {size:,}."
    return overruled(verdict, finding, cure)


def _likeliest_harmed(slices: list[Slice]) -> Slice | None:
    return min((each for each in slices if each.likely_harmed), key=telling_first, default=None)


def _unless_too_early(verdict: Verdict, look: Look) -> Verdict:
    """A pooled gain is clear long before a loss in a part is."""
    if not (open_slice := next((each for each in verdict.slices if each.may_hide_a_loss(look.progress)), None)):
        return verdict
    finding = f"the replies so far may hide a loss on {open_slice.name}"
    return overruled(verdict, finding, "To settle it, judge on more problems.")


def _unless_unscored(verdict: Verdict, worst_case: list[Slice]) -> Verdict:
    """A gain elsewhere must not pay for a slice whose replies got no score."""
    if not (lost := _likeliest_harmed(worst_case)):
        return verdict
    lost = replace(lost, name=f"{lost.name}, in the worst case", harmed=False)
    finding = f"samples that only one side left unscored may hide a loss on {lost.name}"
    return overruled(replace(verdict, slices=[*verdict.slices, lost]), finding, _SCORE_THEM)


def covered(pairs: Pairs) -> Pairs:
    """Without the problems that no reply can pass or fail. If none is left, all still give figures."""
    usable = pairs.faults() == ""
    return pairs[usable] if usable.any() else pairs


def _share_down(share: float) -> str:
    return f"{math.floor(100 * share + 1e-9)}%"


def _says_nothing(pairs: Pairs) -> bool:
    """A test set on which both sides guess has not held. But a fall from chance to below it is still a loss."""
    if np.isnan(pairs.accuracy_change).all():
        return True
    return is_guessing(pairs.base) and is_guessing(pairs.tuned) and pairs.changes()[0].high >= 0


def _with_harm(verdict: Verdict, harmed: list[Slice], margin: float, measure: str) -> Verdict:
    first, *others = harmed
    size = counted(len(first.members), "problem")
    if verdict.outcome is Outcome.WORSE:
        reasons = [*verdict.reasons, f"Harmed slices: {some_of([each.name for each in harmed], 3)}."]
        return replace(verdict, reasons=reasons)
    reasons = [
        f"{_OPENINGS[Outcome.WORSE]}: {measure} fell by {-100 * first.accuracy_change.value:.1f} points on one slice, "
        f"{first.name} ({size}), which is beyond {margin_words(margin)}."
    ]
    if others:
        reasons.append(f"Other harmed slices: {some_of([each.name for each in others], 3)}.")
    return replace(verdict, outcome=Outcome.WORSE, reasons=reasons, problems_needed=None)


def _not_checked(pairs: Pairs, idle_sets: list[str]) -> Iterator[str]:
    yield "safety, truthfulness, and any skill or language that the problems do not ask for"
    yield "kinds of problem that no column or set names, unless their words give them away"
    if not has_other_samples(pairs):
        yield "the problems that the starting model finds easy or hard, which takes --eval.samples=2 or more at random"
    for name in idle_sets:
        yield f"set {name}, on which neither side does better than guessing"


def judge_pooled(pairs: Pairs, margin: float, measure: str = "accuracy", look: Look = ONLY_LOOK) -> Verdict:
    """Shown needs both claims to be shown, so their errors do not add up."""
    check_margin(margin)
    accuracy, tokens = pairs.changes()
    evidence, caveats = _evidence(pairs, measure)

    def verdict(outcome: Outcome, finding: str, *advice: str, needed: int | None = None) -> Verdict:
        return Verdict(outcome, [f"{_OPENINGS[outcome]}: {finding}.", *caveats, *advice], accuracy, tokens, needed)

    if math.isnan(accuracy.value):
        cure = "Find out why the task gives these replies no score, and evaluate again."
        return verdict(Outcome.INCONCLUSIVE, "no problem was scored on both sides", cure)
    if not len(evidence):
        cure = "Run `lit-reason check` to see how the replies are read, and then evaluate again."
        return verdict(Outcome.INCONCLUSIVE, "neither side does better than guessing, so no saving counts", cure)
    faults = []
    wide = pairs.bootstrap().stricter(look.worse)
    if accuracy.high < -margin and wide.share_change(pairs.accuracy_change).high < -margin:
        faults.append(f"{measure} fell by {-100 * accuracy.value:.1f} points, which is beyond {margin_words(margin)}")
    if tokens.low > 1 and wide.ratio(pairs.tuned.tokens, pairs.base.tokens).low > 1:
        faults.append(f"it spends {token_words(tokens.value)}")
    if faults:
        return verdict(Outcome.WORSE, ", and ".join(faults))

    # Both claims must hold for all the problems, and also for those that are evidence.
    strict, changes = evidence.bootstrap().stricter(look.shown), evidence.worst_accuracy_change
    lowest = min(accuracy.low, strict.share_change(changes).low, strict.worst_share_change(changes))
    saves = max(tokens.high, strict.ratio(evidence.tuned.tokens, evidence.base.tokens).high) < 1
    spent = token_words(tokens.value) if saves else "a saving in tokens is not shown"
    spent += ", and" if saves == (lowest > -margin) else ", but"
    advice = []
    if lowest > -margin:
        held = f"{100 * accuracy.value:.1f} points higher" if lowest > 0 else f"within {margin_points(margin)}"
        finding = f"{spent} {measure} is {held}"
        if saves:
            return verdict(Outcome.SHOWN, finding)
    elif evidence.is_unevenly_scored:
        finding = f"{spent} samples that only one side left unscored may hide a loss of {-100 * lowest:.1f} points"
        return verdict(Outcome.INCONCLUSIVE, finding, _SCORE_THEM)
    else:
        unseen = accuracy.low > -margin  # the interval alone would have passed
        loss = -100 * (lowest if unseen else accuracy.low)
        finding = f"{spent} {measure} may be {loss:z.1f} points lower, and the margin is {margin_points(margin)}"
        if unseen:
            in_rounds = "A test in rounds needs a wider interval than the one shown."
            advice.append(in_rounds if look.shown < 1 else "So few problems can miss a rare failure.")
    needed, cure = _problems_needed(evidence, accuracy, tokens, margin, measure)
    return verdict(Outcome.INCONCLUSIVE, finding, *advice, cure, needed=needed)


def overruled(verdict: Verdict, finding: str, *cure: str) -> Verdict:
    """The same figures, where something other than the model may explain them."""
    reasons = [f"{_OPENINGS[Outcome.INCONCLUSIVE]}: {finding}.", *cure, *verdict.doubts]
    reasons += _traffic_note(verdict.unscored_traffic)
    return replace(verdict, outcome=Outcome.INCONCLUSIVE, reasons=reasons, problems_needed=None)


def _evidence(pairs: Pairs, measure: str) -> tuple[Pairs, list[str]]:
    """The problems that could show a loss of accuracy, each once, and why others are not among them."""
    useful, caveats = ~np.isnan(pairs.worst_accuracy_change), []
    for name, part in pairs.by_set().items():
        if is_guessing(part.tuned) and is_guessing(part.base):
            useful &= pairs.base.set_name != name
            chance = part.base.chance.mean()
            level = f"no better than chance ({chance:.0%})" if chance > _NEAR_CHANCE else f"at or near zero {measure}"
            caveats.append(f"On {name}, both sides are {level}: the task or the golds are probably misread.")
    if (clusters := pairs.clusters()) < len(pairs):
        caveats.append(
            f"Copies and related problems count as one, so these {len(pairs):,} problems count as {clusters:,}."
        )
    return pairs[useful].distinct(), caveats


def is_guessing(scores: Scores) -> bool:
    chance = known_mean(np.where(scores.scored, scores.chance, np.nan))
    if known_mean(scores.accuracy) <= chance + _NEAR_CHANCE * (1 - chance):
        return True
    return bool(chance > 0 and scores.bootstrap().share(scores.accuracy).low <= chance)


def _problems_needed(
    pairs: Pairs, accuracy: Estimate, tokens: Estimate, margin: float, measure: str
) -> tuple[int | None, str]:
    bootstrap, saving, room, premises = pairs.bootstrap(), 1 - tokens.value, accuracy.value + margin, []
    if not saving > 0:
        if not math.isfinite(saving) or tokens.low > 1 - _SUPPOSED_SAVING:
            return None, "No saving was measured, so more problems are unlikely to show one."
        saving = _SUPPOSED_SAVING
        premises.append(f"the true saving is {saving:.0%}")
    if room <= margin / 4:  # so near the margin, the number would be huge and mean nothing
        room = margin
        premises.append(f"{measure} is really unchanged")
    if not room:
        return None, f"With a margin of 0, only a rise in {measure} can pass. To settle it, allow a margin."
    premise = " and ".join(premises) or "the measured changes hold"
    prompts = bootstrap.prompts
    for_accuracy = prompts_needed(prompts * bootstrap.variance(pairs.worst_accuracy_change), room)
    token_variance = prompts * bootstrap.variance(pairs.tuned.tokens, pairs.base.tokens)
    for_tokens = prompts_needed(token_variance, saving, rare_losses=False)
    needed = _rounded_up(max(for_accuracy, for_tokens, MIN_PROMPTS, 1.2 * prompts) * len(pairs) / prompts)
    return needed, f"About {counted(needed, 'problem')} would settle it, if {premise}. It was judged on {len(pairs):,}."


def _rounded_up(count: float) -> int:
    """To two digits."""
    unit = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return math.ceil(count / unit) * unit
