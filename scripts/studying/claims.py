"""The papers' claims, each as differences between arms that are paired by seed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.verdict import DEFAULT_MARGIN
from studying.arms import BASE
from studying.measures import Measure, Result, Results, in_words, over_seeds

_SIMPLE, _HARD = (2, 3), (5, 6)  # levels
_MARGIN = 100 * DEFAULT_MARGIN  # in points


@dataclass(frozen=True)
class Check:
    """It holds if the whole interval of `value` lies on the wanted side of `bound`."""

    words: str
    arms: tuple[str, ...]
    value: Callable[..., float]  # of the arms' results on one seed
    above: bool
    bound: float = 0.0
    style: str = "+.1f"

    def estimate(self, results: Results) -> Estimate | None:
        seeds = set.intersection(*(set(results.get(arm, ())) for arm in self.arms))
        values = [self.value(*(results[arm][seed] for arm in self.arms)) for seed in sorted(seeds)]
        return over_seeds(values) if values and np.isfinite(values).all() else None

    def verdict(self, estimate: Estimate) -> str:
        if estimate.low <= self.bound <= estimate.high:
            return "not shown"
        return "held" if (estimate.low > self.bound) == self.above else "failed"


def _points(arm: str, other: str, above: bool = True, bound: float = 0.0) -> Check:
    words = f"accuracy, {arm} less {other}, points"
    return Check(words, (arm, other), lambda a, b: 100 * (a.accuracy - b.accuracy), above, bound)


def _tokens(arm: str, other: str, levels: tuple[int, ...] = (), above: bool = False, bound: float = 0.0) -> Check:
    measure: Measure = (lambda run: run.tokens_at(levels)) if levels else (lambda run: run.tokens)
    words = f"tokens{f' at levels {levels[0]}-{levels[-1]}' if levels else ''}, {arm} against {other}, %"
    return Check(words, (arm, other), lambda a, b: 100 * (measure(a) / measure(b) - 1), above, bound)


def _more(name: str, measure: Measure, arm: str, other: str, style: str = "+.1f") -> Check:
    return Check(f"{name}, {arm} less {other}", (arm, other), lambda a, b: measure(a) - measure(b), True, style=style)


def _tokens_by_size(run: Result) -> float:
    return 100 * (run.by_size[5].tokens.mean() / run.by_size[1].tokens.mean() - 1) if run.by_size else np.nan


def _points_lost_by_size(run: Result) -> float:
    return 100 * (run.by_size[1].accuracy.mean() - run.by_size[5].accuracy.mean()) if run.by_size else np.nan


def _worst_fall(run: Result) -> float:
    accuracy = run.curve("train/accuracy")
    return 100 * (np.maximum.accumulate(accuracy) - accuracy).max()


def _late_entropy(run: Result) -> float:
    return np.array_split(run.curve("train/entropy"), 2)[1].mean()


def _entropy_rise(run: Result) -> float:
    entropy = run.curve("train/entropy")
    return entropy[1 : len(entropy) // 2].mean() - entropy[0]


CLAIMS = {
    "1. BCR cuts tokens without losing accuracy, and beats a hard cap": (
        _tokens("bcr", BASE),
        _points("bcr", BASE, bound=-_MARGIN),
        _points("bcr", "hard_cap"),
        _tokens("bcr", "hard_cap"),
    ),
    "2. Tokens fall as N grows, and BCR loses accuracy more slowly": (
        Check("tokens, N = 5 against N = 1, base, %", (BASE,), _tokens_by_size, above=False),
        Check("tokens, N = 5 against N = 1, bcr, %", ("bcr",), _tokens_by_size, above=False),
        _more("points lost from N = 1 to 5", _points_lost_by_size, BASE, "bcr"),
    ),
    "3. An explicit penalty is unstable where the budget is not": (
        _more("worst fall in training, points", _worst_fall, "length_penalty", "bcr"),
        _points("bcr", "length_penalty"),
    ),
    "4. DeepCompress shortens Simple, lengthens Hard, and beats DAPO and fixed betas": (
        _tokens("deepcompress", "dapo", _SIMPLE),
        _tokens("deepcompress", "dapo", _HARD, above=True),
        _tokens("deepcompress", "dapo"),
        *(_points("deepcompress", other) for other in ("dapo", "fixed_penalty", "fixed_bonus")),
    ),
    "5. Entropy is highest under a bonus, lowest under a penalty, and rises at first": (
        _more("late entropy", _late_entropy, "fixed_bonus", "deepcompress", "+.3f"),
        _more("late entropy", _late_entropy, "deepcompress", "fixed_penalty", "+.3f"),
        Check("early rise of entropy, deepcompress", ("deepcompress",), _entropy_rise, above=True, style="+.3f"),
    ),
    "6. Correct-only conditioning and the EMA each matter": tuple(
        check
        for other in ("no_correct_only", "no_ema")
        for check in (_points("deepcompress", other), _tokens("deepcompress", other))
    ),
    "The aims of `recommended`": (
        _points("recommended", "grpo", bound=-_MARGIN),
        Check(
            "accuracy at level 6, recommended less grpo, points",
            ("recommended", "grpo"),
            lambda a, b: 100 * (a.accuracy_at(6) - b.accuracy_at(6)),
            above=True,
            bound=-_MARGIN,
        ),
        _tokens("recommended", BASE, bound=-50),
        Check(
            "accuracy, recommended less forcing at equal tokens, points",
            ("recommended",),
            lambda run: 100 * (run.accuracy - run.forced_accuracy),
            above=True,
            bound=10,
        ),
        _tokens("recommended", "bcr"),
        _points("recommended", "bcr", bound=-_MARGIN),  # or a collapse would count as a saving
    ),
}


def claim_rows(results: Results) -> Iterator[list[str]]:
    """A row for each check whose arms have been run."""
    for claim, checks in CLAIMS.items():
        estimates = [(check, estimate) for check in checks if (estimate := check.estimate(results))]
        for index, (check, estimate) in enumerate(estimates):
            wanted = f"{'above' if check.above else 'below'} {check.bound:g}"
            yield [claim * (index == 0), check.words, wanted, in_words(estimate, check.style), check.verdict(estimate)]
