"""The terms that a reward is the weighted sum of."""

import re
from dataclasses import dataclass

import numpy as np

from lit_reason.records import Group


@dataclass
class Term:
    """Subclass it and override `__call__`. Its mean, times its weight, is logged as `reward/NAME`.

    Args:
        weight: What its values are multiplied by.
    """

    weight: float = 1.0
    starting_tokens = 1.0  # for one problem, in the run's first step; RL sets it

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        """[G] values, given the running pass ratio and the budget that the group was sampled under."""
        raise NotImplementedError


@dataclass
class Outcome(Term):
    """The mean score of a rollout's problems, on a scale that takes 0 to `wrong` and leaves 1."""

    wrong: float = 0.0

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        return np.nansum(self.wrong + (1 - self.wrong) * group.scores, 1) / group.scored.sum(1).clip(min=1)


@dataclass
class Format(Term):
    """1 if every problem has its own answer, in order, and the rollout then stops."""

    needs_accuracy: bool = False

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        return group.well_formed * (group.correct.mean(1) if self.needs_accuracy else 1.0)


@dataclass
class Length(Term):
    """DeepCompress (arXiv 2510.27419): sigmoid(-beta * z), with beta = pass ratio - EMA and z the standardised length.

    In a packed prompt each problem has its own beta, and z is over the rollouts that reached it.
    """

    beta: float | None = None
    correct_only: bool = True
    when_all_correct: bool = False

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        if group.correct[group.scored].all() and not self.when_all_correct:
            return np.zeros(len(group.rollouts))
        beta = group.pass_ratios - ema if self.beta is None else self.beta
        counted = group.reached & group.scored
        z = _standardise(group.segment_tokens, counted)
        return ((group.correct if self.correct_only else counted) / (1 + np.exp(beta * z))).mean(1)


class LengthPenalty(Term):
    """Minus the share of the budget that a rollout used, right or wrong."""

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        return -group.lengths / budget


@dataclass
class Overlong(Term):
    """DAPO (arXiv 2503.14476): it falls from 0 to -1 over the last `share` of the budget."""

    share: float = 0.2

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        buffer = self.share * budget
        return np.minimum(0, (budget - buffer - group.lengths) / buffer)


def _standardise(lengths: np.ndarray, reached: np.ndarray) -> np.ndarray:
    count = reached.sum(0).clip(min=1)
    deviations = (lengths - (lengths * reached).sum(0) / count) * reached
    std = np.sqrt((deviations**2).sum(0) / count)
    # Shares of a token are not exact in binary, so equal lengths can leave a std of rounding error.
    return np.divide(deviations, std, out=np.zeros_like(deviations), where=std > 1e-6)
