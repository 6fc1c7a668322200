"""One number for sweeps and for the best checkpoint: fewer tokens, but only where accuracy holds."""

import logging
import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.analysis.holding import fallen_slices
from lit_reason.analysis.pairing import pair
from lit_reason.analysis.scores import score
from lit_reason.analysis.verdict import DEFAULT_MARGIN
from lit_reason.analysis.wording import points
from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.callbacks.reporting import log_metrics, validated
from lit_reason.errors import UserError, require
from lit_reason.ranks import Ranks
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)


class Objective(Callback):
    """Logs `val/objective`: the starting tokens over the present ones, or below the floor the negative shortfall.

    It is negative too if a slice has fallen since the first validation. `val/fallen_slices` counts those.

    Args:
        accuracy_floor: A share from 0 to 1; null is the starting policy's accuracy less --margin.
        margin: The loss of accuracy that you accept, as a share.
    """

    def __init__(self, accuracy_floor: float | None = None, margin: float = DEFAULT_MARGIN) -> None:
        require(0 <= (accuracy_floor or 0) <= 1, "--objective.accuracy_floor is a share: set it from 0 to 1")
        self.accuracy_floor = accuracy_floor
        self.margin = margin
        self.start: dict[str, float] = {}
        self._slice_shortfalls: list[float] = []

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """It comes before the module's own hook, in which the plateau reads the count."""
        if trainer.state.fn == TrainerFn.FITTING:
            self._slice_shortfalls = Ranks.on_first(lambda: self._fallen(trainer)) if self.start else []
            log_metrics(trainer, {"val/fallen_slices": len(self._slice_shortfalls)})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            accuracy, tokens = validated(trainer, "accuracy"), validated(trainer, "tokens_per_problem")
            log_metrics(trainer, {"val/objective": self.score(accuracy, tokens, trainer.global_step)})

    def score(self, accuracy: float, tokens: float, step: int = 0) -> float:
        if math.isnan(accuracy):  # the task scored no reply
            return math.nan
        self.start = self.start or {"accuracy": accuracy, "tokens": tokens, "step": step}
        if accuracy < self._floor:
            return accuracy - self._floor
        return -max(self._slice_shortfalls) if self._slice_shortfalls else self.start["tokens"] / max(tokens, 1e-9)

    @property
    def _floor(self) -> float:
        return self.start["accuracy"] - self.margin if self.accuracy_floor is None else self.accuracy_floor

    def _fallen(self, trainer: Trainer) -> list[float]:
        """How far each fallen slice is beyond the margin. A slice may lose what the floor lets the whole lose."""
        run = StepRecorder.of(trainer).run
        margin = max(self.start["accuracy"] - self._floor, self.margin)
        steps = int(self.start.get("step", 0)), trainer.global_step
        try:
            pairs = pair(*(score(read_evaluation(run.evaluation(step))) for step in steps))
        except UserError:  # a run that branched off has left its first validation behind
            return []
        fallen = fallen_slices(pairs, margin)
        for each in fallen[:1]:
            log.info(f"A slice has fallen on validation: {one_line(each.name)}, {points(each.accuracy_change)}.")
        return [-each.accuracy_change.value - margin for each in fallen]

    def state_dict(self) -> dict[str, Any]:
        return dict(self.start)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start = dict(state_dict)
