"""Measure how often the intervals cover the truth, and how often `compare` wrongly says "shown".

    python scripts/simulate_intervals.py --trials=2000

Problems have a difficulty, lengths are log-normal and grow with it, and the problems of a prompt share its luck.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores
from lit_reason.analysis.verdict import Outcome, judge_pooled
from lit_reason.cli.parsing import call_with_flags
from lit_reason.terminal import table

MARGIN = 0.05


@dataclass(frozen=True)
class World:
    """A population of problems and two models."""

    problems: int
    samples: int
    problems_per_prompt: int = 1
    skill: float = 0.8  # the base's mean log-odds of a correct answer
    loss: float = 0.03  # the share of its correct answers that the tuned model loses
    whole_problems: bool = False  # lost on a few problems altogether, not spread over all
    token_ratio: float = 0.7

    def draw(self, random: np.random.Generator) -> Pairs:
        prompt = np.arange(self.problems) // self.problems_per_prompt
        difficulty = 1.5 * random.normal(size=(self.problems, 1))
        base, tuned = (self._answer(random, prompt, difficulty, ratio) for ratio in (1, self.token_ratio))
        kept = random.random((self.problems, 1 if self.whole_problems else self.samples)) >= self.loss
        return Pairs(_scores(prompt, *base), _scores(prompt, tuned[0] & kept, tuned[1]))

    def _answer(
        self, random: np.random.Generator, prompt: np.ndarray, difficulty: np.ndarray, token_ratio: float
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = (self.problems, self.samples)
        luck = random.normal(size=(prompt[-1] + 1, self.samples))[prompt]
        knack = 0.5 * random.normal(size=(self.problems, 1))  # each model has problems that suit it
        correct = random.logistic(size=shape) < self.skill - difficulty + luck + knack
        return correct, token_ratio * 1000 * np.exp(0.3 * (difficulty - luck - knack + random.normal(size=shape)))

    def base_truth(self) -> tuple[float, float]:
        """The base's accuracy, by quadrature, and its tokens a problem."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(80)
        variance = 1.5**2 + 1 + 0.5**2
        accuracy = np.average(1 / (1 + np.exp(np.sqrt(variance) * nodes - self.skill)), weights=weights)
        return float(accuracy), float(1000 * np.exp(0.3**2 * (variance + 1) / 2))


WORLDS = {
    "30 x 1": World(30, 1),
    "30 x 16": World(30, 16),
    "100 x 4": World(100, 4),
    "500 x 1": World(500, 1),
    "60 x 4, N = 3": World(60, 4, 3),
    "300 x 2, N = 5": World(300, 2, 5),
    "200 x 1, 95% right": World(200, 1, skill=4.4),
    "100 x 8, 95% right": World(100, 8, skill=4.4),
    "30 x 16, 95% right": World(30, 16, skill=4.4),
    "30 x 16, 10% right": World(30, 16, skill=-3.3),
    "15 x 4": World(15, 4),
}


def coverage(world: World, trials: int) -> dict[str, float]:
    random, hits = np.random.default_rng(1), []
    accuracy, tokens = world.base_truth()
    for _ in range(trials):
        pairs = world.draw(random)
        base, bootstrap = pairs.base, pairs.base.bootstrap()
        found = {
            "accuracy": (bootstrap.share(base.accuracy), accuracy),
            "tokens": (bootstrap.ratio(base.tokens), tokens),
            "tokens a correct": (bootstrap.ratio(base.tokens, base.accuracy), tokens / accuracy),
            "accuracy change": (bootstrap.share_change(pairs.accuracy_change), -world.loss * accuracy),
            "token change": (bootstrap.ratio(pairs.tuned.tokens, base.tokens), world.token_ratio),
        }
        hits.append([estimate.low <= truth <= estimate.high for estimate, truth in found.values()])
    return dict(zip(found, np.mean(hits, axis=0).tolist(), strict=True))


def shown(world: World, trials: int, margin: float = MARGIN) -> float:
    random = np.random.default_rng(2)
    return sum(judge_pooled(world.draw(random), margin).outcome is Outcome.SHOWN for _ in range(trials)) / trials


def wrongly_shown(world: World, trials: int) -> dict[str, float]:
    """In each case the other claim is easy to show, so that it hides no error."""
    at_margin = replace(world, loss=MARGIN / world.base_truth()[0], token_ratio=0.1)
    return {
        "no saving": shown(replace(world, loss=0, token_ratio=1), trials, margin=0.9),
        "loss, spread": shown(at_margin, trials),
        "loss, whole problems": shown(replace(at_margin, whole_problems=True), trials),
    }


def _scores(prompt: np.ndarray, correct: np.ndarray, tokens: np.ndarray) -> Scores:
    zeros, lengths = np.zeros(len(prompt)), tokens.mean(axis=1)
    shares = (np.bincount(prompt, lengths) / np.bincount(prompt))[prompt]
    no_copies, all_scored = np.arange(len(prompt)), np.ones(len(prompt))
    unused: Any = dict.fromkeys(("evaluation", "facts", "set_name", "position", "difficulty", "chance"), zeros)
    measured = {"scored": all_scored, "accuracy": correct.mean(axis=1), "tokens": shares}
    return Scores(rows=correct, prompt=prompt, copy=no_copies, cluster=no_copies, **unused, **measured)


def simulate(*, trials: int = 2000) -> None:
    """Print both tables.

    Args:
        trials: Simulated evaluations for each cell.
    """
    # With 64 problems, "no loss seen" is only just rare enough at this margin: the hardest case for the verdict.
    flawless = {f"{n} x {k}, all right": World(n, k, skill=50) for n, k in ((40, 1), (64, 1), (100, 8))}
    for title, measure, worlds in (("covered", coverage, WORLDS), ("wrongly shown", wrongly_shown, WORLDS | flawless)):
        results = {name: measure(world, trials) for name, world in worlds.items()}
        rows = [[name, *(f"{share:.1%}" for share in shares.values())] for name, shares in results.items()]
        print(table([[title, *next(iter(results.values()))], *rows]), end="\n\n", flush=True)


if __name__ == "__main__":
    call_with_flags(simulate, sys.argv)
