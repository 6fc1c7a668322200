"""DeepCompress's running pass ratio, which divides Simple problems from Hard ones."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from lit_reason.callbacks.reporting import StepWatcher
from lit_reason.errors import require
from lit_reason.records import Group, StepReport

log = logging.getLogger(__name__)

_FADED = 0.36  # what is left of the start after about 100 steps at the paper's decay


class PassRatioEMA(StepWatcher):
    """The moving average of the batch pass ratio.

    Args:
        decay: The weight of the old value in each step's update.
        start: The value before the first step. `first` takes the first step's own pass ratio, which suits short runs.
    """

    def __init__(self, decay: float = 0.99, start: float | Literal["first"] = 1.0) -> None:
        require(0 <= decay <= 1, "--pass_ratio.decay must be from 0 to 1")
        require(start == "first" or 0 <= start <= 1, "--pass_ratio.start must be first, or from 0 to 1")
        self.decay = decay
        self.start = start
        self.value = None if start == "first" else float(start)

    def update(self, sampled: Sequence[Group]) -> float:
        """Take in all of a step's groups, before any are filtered out, and give the value for that step's rewards."""
        ratios = _pass_ratios(sampled)
        if ratios.size:
            batch = float(ratios.mean())
            self.value = batch if self.value is None else self.decay * self.value + (1 - self.decay) * batch
        return self.current

    @property
    def current(self) -> float:
        return 1.0 if self.value is None else self.value

    def warn_if_run_is_short(self, steps: int) -> None:
        if self.start == 1 and steps > 0 and self.decay**steps > _FADED:
            log.warning(
                f"The pass ratio starts at 1 and fades too slowly for {steps} steps, so most problems will count as "
                "Hard and earn longer answers: set --pass_ratio.start=first."
            )

    def watch(self, report: StepReport) -> dict[str, float]:
        metrics = {"pass_ratio/ema": report.ema}
        if (ratios := _pass_ratios(report.sampled)).size:
            shares = {"batch": ratios, "simple": ratios > report.ema, "hard": ratios < report.ema}
            metrics |= {f"pass_ratio/{name}": values.mean() for name, values in shares.items()}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.value = state_dict["value"]


def _pass_ratios(groups: Sequence[Group]) -> np.ndarray:
    """One for each problem that some rollout reached, with a score."""
    return np.array([ratio for group in groups for ratio in group.pass_ratios[(group.reached & group.scored).any(0)]])
