"""The length reward of the `brevity` recipe: it presses as hard as a problem's pass rate allows.

saved = clip((the group's mean length - length) / the mean length in the run's first step, -0.5, 0.5)
R     = correct + weight * pass rate * saved,   with pass rate = (right + 1) / (rollouts + 2)
"""

from dataclasses import dataclass

import numpy as np

from lit_reason.records import Group
from lit_reason.rl.terms import Term

_MOST = 0.5


@dataclass
class Brevity(Term):
    """What a rollout saves against its group, as a share of the starting length, times the problem's pass rate.

    Giving up loses the pass rate and gains half of it at most, so at a weight under 2 it pays only where hardly any
    rollout is right. A token is worth the same all through a run. Against the present length it would be worth ever
    more, and a weak model would end by dropping its working.

    Args:
        by_pass_rate: False presses every problem alike.
    """

    by_pass_rate: bool = True

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        counted = group.reached & group.scored
        tokens = group.segment_tokens
        usual = (tokens * counted).sum(0) / counted.sum(0).clip(min=1)
        saved = ((usual - tokens) / self.starting_tokens).clip(-_MOST, _MOST)
        pass_rate = (group.correct.sum(0) + 1) / (counted.sum(0) + 2)
        return (counted * saved * (pass_rate if self.by_pass_rate else 1)).mean(1)
