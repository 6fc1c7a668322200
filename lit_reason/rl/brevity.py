"""The length reward of the `recommended` recipe: it presses as hard as a problem's pass rate allows.

R = correct * (1 + weight * pass rate * clip(1 - length / mean length of the right rollouts, -0.5, 0.5))
"""

from dataclasses import dataclass

import numpy as np

from lit_reason.records import Group
from lit_reason.rl.terms import Term

_MOST = 0.5  # so that with a weight of 1 the longest right answer still beats a wrong one by half


@dataclass
class Brevity(Term):
    """What a right answer saves, as a share of its group's mean right answer.

    The shares of a group sum to about 0, so being right is worth the same at any length of reply. They shrink when
    only needed tokens are left, whereas a standardised length would press as hard as ever.

    Args:
        by_pass_rate: Multiply by the problem's pass rate, so that a problem that is often failed is hardly pressed.
    """

    by_pass_rate: bool = True

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        right, tokens = group.correct, group.segment_tokens
        usual = (tokens * right).sum(0) / right.sum(0).clip(min=1)
        saved = (1 - tokens / usual.clip(min=1)).clip(-_MOST, _MOST)
        return (right * saved * (group.pass_ratios if self.by_pass_rate else 1)).mean(1)
