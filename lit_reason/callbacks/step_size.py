"""Chooses the learning rate from how far the steps so far have moved the policy."""

import math
from typing import Any

from lightning.pytorch import Callback

from lit_reason.settings import OptimSettings

_MEMORY = 0.7  # one step's KL is a noisy measure
_FULL_STEPS = 4  # then the target falls as 1 / step, since later gradients are mostly noise
_MOST_GROWTH = 30.0  # in one step
_RISE = 1.5  # a rate that has settled wavers by less from step to step


class StepSize(Callback):
    """For --optim.target_kl. A small step's KL grows as the square of its rate, which gives the rate for the target."""

    def __init__(self) -> None:
        self.state: dict[str, float] = {}

    def next_rate(self, optim: OptimSettings, step: int, peak: float, present: float | None) -> float:
        """`step` counts the present method's, from 1. After the warm-up, a rate that a callback has set stays."""
        if step == 1:
            self.state = {}
        if optim.adapts:
            return self.rate(optim.adapts, step, least=peak)
        if step <= optim.warmup_steps:
            return peak * step / optim.warmup_steps
        return peak if step == 1 or present is None else present

    def rate(self, target_kl: float, step: int, least: float) -> float:
        """It never goes below the usual rate."""
        if not self.state:
            return least
        target = target_kl * min(1, _FULL_STEPS / step)
        wanted = math.sqrt(target * self.state["squared_rate"] / self.state["kl"]) if self.state["kl"] else math.inf
        return max(least, min(wanted, _MOST_GROWTH * self.state["rate"]))

    def expected_kl(self, rate: float) -> float | None:
        return rate**2 * self.state["kl"] / self.state["squared_rate"] if self.state.get("squared_rate") else None

    def is_rising(self, target_kl: float | None, step: int) -> bool:
        """Whether the steps so far were too small to gain anything."""
        if not (self.state and target_kl):
            return False
        return step <= _FULL_STEPS or self.rate(target_kl, step + 1, least=0) > _RISE * self.state["rate"]

    def update(self, rate: float, kl: float) -> None:
        sums = {name: _MEMORY * self.state.get(name, 0) + new for name, new in (("squared_rate", rate**2), ("kl", kl))}
        self.state = sums | {"rate": rate}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = dict(state_dict)
