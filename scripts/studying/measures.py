"""What a finished run measured, and intervals over seeds."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.runs import Series, read_baselines, read_curve, read_metrics
from lit_reason.analysis.scores import Scores, score
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.storage.run_folder import RunFolder
from studying.arms import ARMS
from studying.folder import Study

PARTS = 10  # a training curve is the means of this many parts, of equal tokens


@dataclass(frozen=True)
class Result:
    """One arm on one seed."""

    study: Study
    folder: Path

    @functools.cached_property
    def scores(self) -> Scores:
        return score(read_evaluation(self.folder / "validate"))

    @property
    def accuracy(self) -> float:
        return float(self.scores.accuracy.mean())

    @property
    def tokens(self) -> float:
        return float(self.scores.tokens.mean())

    def tokens_at(self, levels: Sequence[int]) -> float:
        return float(self.scores.tokens[np.isin(self.scores.difficulty, levels)].mean())

    def accuracy_at(self, level: int) -> float:
        return float(self.scores.accuracy[self.scores.difficulty == level].mean())

    @property
    def forced_accuracy(self) -> float:
        """What budget forcing gets the starting model in as many tokens, by mixing the two nearest limits."""
        tokens, accuracy = zip(*((s.tokens.mean(), s.accuracy.mean()) for s in forcing_curve(self.study)), strict=True)
        return float(np.interp(self.tokens, tokens, accuracy))

    @functools.cached_property
    def by_size(self) -> dict[int, Scores]:
        """By N; empty unless `scale` has finished."""
        finished = RunFolder(self.folder / "scale").status().get("finished")
        curve = read_curve(self.folder / "scale") if finished else []
        return dict(sorted((point.problems_per_prompt, point.scores) for point in curve))

    @functools.cached_property
    def metrics(self) -> dict[str, Series]:
        return read_metrics(self.folder / "fit")

    def curve(self, column: str) -> np.ndarray:
        """[PARTS] a training metric. Arms take different numbers of steps, so each step counts by its tokens."""
        series = self.metrics[column]
        tokens = np.array([self.metrics["train/completion_tokens"][step] for step in series])
        return part_means(np.array(list(series.values())), tokens, PARTS)


Results = dict[str, dict[int, Result]]  # by arm and seed
Measure = Callable[[Result], float]


def read_results(study: Study) -> Results:
    """In the order of ARMS."""
    order = [each.name for arm in ARMS.values() for each in (arm, *arm.trials())]
    results: Results = {}
    for arm, seed in sorted((order.index(arm), seed) for arm, seed in study.evaluated() if arm in order):
        results.setdefault(order[arm], {})[seed] = Result(study, study.run(order[arm], seed))
    return results


@functools.cache
def free_scores(study: Study) -> dict[str, Scores]:
    """The miniature has never met the words of a request for brevity, so those rows are left out."""
    return {name: score(each) for name, each in read_baselines(study.free).items() if not name.startswith("brief")}


def forcing_curve(study: Study) -> list[Scores]:
    """From the lowest limit up to the starting model with none."""
    own = (each for name, each in free_scores(study).items() if name.startswith(("forced", "base")))
    return sorted(own, key=lambda each: each.tokens.mean())


def part_means(values: np.ndarray, weights: np.ndarray, parts: int) -> np.ndarray:
    edges, sums = np.cumsum([0, *weights]), np.cumsum([0, *(values * weights)])
    return np.diff(np.interp(np.linspace(0, edges[-1], parts + 1), edges, sums)) * parts / edges[-1]


def over_seeds(values: Sequence[float]) -> Estimate:
    """The mean, with Student's 95% interval. One seed says nothing of the spread."""
    mean = float(np.mean(values))
    reach = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else math.inf
    return Estimate(mean, mean - reach, mean + reach)


def in_words(estimate: Estimate, style: str) -> str:
    interval = f" ({estimate.low:{style}} to {estimate.high:{style}})" if math.isfinite(estimate.low) else ""
    return f"{estimate.value:{style}}{interval}"
