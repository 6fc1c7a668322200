"""Comparing the rollouts of a group."""

import numpy as np

from lit_reason.records import Group

_EPSILON = 1e-4
_TIE = 1e-9  # the same terms summed in another order differ by less than this


def advantages(rewards: np.ndarray, divide_by_std: bool) -> np.ndarray:
    """[G] each reward against its group's: exactly 0 for a tied group."""
    rewards = rewards.astype(np.float64)
    if np.ptp(rewards) < _TIE:
        return np.zeros_like(rewards)
    centred = rewards - rewards.mean()
    return centred / (rewards.std(ddof=1) + _EPSILON) if divide_by_std else centred


def is_mixed(group: Group) -> bool:
    """Dynamic sampling's test: some problem has both right and wrong answers."""
    return bool((group.correct.any(0) & ~group.correct.all(0)).any())
