"""BCR's reward, DeepCompress's, their combination and the controls: one formula with different weights."""

from dataclasses import dataclass

import numpy as np

from lit_reason.errors import require
from lit_reason.records import Group


@dataclass
class Reward:
    """The reward of each rollout. Subclass it and override `__call__` for your own.

    Args:
        wrong: The outcome of a wrong answer; a right one is 1. BCR uses 0 and DeepCompress -1.
        format_weight: Paid when every answer is labelled and in order, and the rollout then stops.
        format_needs_accuracy: Multiply that pay by the share of right answers, so that a tidy guess earns nothing.
        alpha: The weight of DeepCompress's length reward.
        beta: Fix beta: 1 always favours shorter answers and -1 longer ones. Null follows each problem's pass ratio.
        correct_only: Give the length reward to right answers only.
        length_when_all_correct: Give the length reward in groups with no wrong answer too.
        overlong_share: DAPO's penalty falls from 0 to -1 over this last share of the budget.
        length_penalty: Subtract this times length / budget from every rollout: the explicit control.
    """

    wrong: float = 0.0
    format_weight: float = 0.1
    format_needs_accuracy: bool = False
    alpha: float = 0.0
    beta: float | None = None
    correct_only: bool = True
    length_when_all_correct: bool = False
    overlong_share: float = 0.0
    length_penalty: float = 0.0

    def __post_init__(self) -> None:
        for name in ("wrong", "format_weight", "alpha", "beta", "length_penalty"):
            require(np.isfinite(getattr(self, name) or 0), f"--reward.{name} must be a finite number")
        require(self.wrong < 1, "--reward.wrong must be below 1, the outcome of a right answer")
        require(0 <= self.overlong_share <= 1, "--reward.overlong_share is a share of the budget: set it from 0 to 1")
        for name in ("format_weight", "alpha", "length_penalty"):
            require(getattr(self, name) >= 0, f"--reward.{name} must be 0 or more")

    @property
    def uses_ema(self) -> bool:
        return self.alpha > 0 and self.beta is None

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        """[G] rewards, given the running pass ratio and the budget that the group was sampled under."""
        outcomes = np.where(group.correct, 1.0, self.wrong)
        reward = (outcomes + self.alpha * self._length_reward(group, ema)).mean(1)
        reward += self.format_weight * group.well_formed * (group.correct.mean(1) if self.format_needs_accuracy else 1)
        reward -= self.length_penalty * group.lengths / budget
        if self.overlong_share:
            buffer = self.overlong_share * budget
            reward += np.minimum(0, (budget - buffer - group.lengths) / buffer)
        return reward

    def _length_reward(self, group: Group, ema: float) -> np.ndarray:
        """[G, N] sigmoid(-beta * z), over the rollouts that reached each problem."""
        if group.correct.all() and not self.length_when_all_correct:
            return np.zeros(group.correct.shape)
        beta = group.pass_ratios - ema if self.beta is None else self.beta
        z = _standardise(group.segment_tokens, group.reached)
        return (group.correct if self.correct_only else group.reached) / (1 + np.exp(beta * z))


def _standardise(lengths: np.ndarray, reached: np.ndarray) -> np.ndarray:
    count = reached.sum(0).clip(min=1)
    deviations = (lengths - (lengths * reached).sum(0) / count) * reached
    std = np.sqrt((deviations**2).sum(0) / count)
    # Shares of a token are not exact in binary, so equal lengths can leave a std of rounding error.
    return np.divide(deviations, std, out=np.zeros_like(deviations), where=std > 1e-6)
