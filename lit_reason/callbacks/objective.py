"""One number for sweeps and for the best checkpoint: fewer tokens, but only above an accuracy floor."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.analysis.verdict import DEFAULT_MARGIN
from lit_reason.callbacks.reporting import log_metrics, validated
from lit_reason.errors import require


class Objective(Callback):
    """Logs `val/objective`: the starting tokens over the present ones, or below the floor the negative shortfall.

    Args:
        accuracy_floor: A share from 0 to 1; null is the starting policy's accuracy less --margin.
        margin: The loss of accuracy that you accept, as a share.
    """

    def __init__(self, accuracy_floor: float | None = None, margin: float = DEFAULT_MARGIN) -> None:
        require(0 <= (accuracy_floor or 0) <= 1, "--objective.accuracy_floor is a share: set it from 0 to 1")
        self.accuracy_floor = accuracy_floor
        self.margin = margin
        self.start: dict[str, float] = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            accuracy, tokens = validated(trainer, "accuracy"), validated(trainer, "tokens_per_problem")
            log_metrics(trainer, {"val/objective": self.score(accuracy, tokens)})

    def score(self, accuracy: float, tokens: float) -> float:
        if math.isnan(accuracy):  # the task scored no reply
            return math.nan
        self.start = self.start or {"accuracy": accuracy, "tokens": tokens}
        floor = self.start["accuracy"] - self.margin if self.accuracy_floor is None else self.accuracy_floor
        return self.start["tokens"] / max(tokens, 1e-9) if accuracy >= floor else accuracy - floor

    def state_dict(self) -> dict[str, Any]:
        return dict(self.start)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start = dict(state_dict)
