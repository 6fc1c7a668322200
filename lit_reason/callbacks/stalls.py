"""Ends a run that has stopped learning."""

import logging
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.errors import CleanStop
from lit_reason.records import StepReport, accuracy

log = logging.getLogger(__name__)

MAX_IDLE_STEPS = 10


class Stalled(CleanStop):
    """Going on with the same flags would not help."""


class StallGuard(Callback):
    def __init__(self) -> None:
        self.idle_steps = self._wrong_steps = 0
        self._reason = ""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        report = outputs["report"]
        self.idle_steps = 0 if report.metrics["train/updates"] else self.idle_steps + 1
        if self.idle_steps:
            self._reason = _why_idle(report)
            log.warning(f"Step {trainer.global_step} had nothing to learn from and was skipped: {self._reason}.")
            return
        # A length reward has a gradient even then, so such a run never stalls.
        self._wrong_steps = self._wrong_steps + 1 if accuracy(report.sampled) == 0 else 0
        if self._wrong_steps == MAX_IDLE_STEPS:
            log.warning(
                f"No answer was right in {MAX_IDLE_STEPS} steps, so accuracy guards nothing and the model may learn to "
                "give up: use easier problems, or look at --task and --task.pass_score with `lit-reason check`."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.idle_steps >= MAX_IDLE_STEPS:
            self.idle_steps = 0  # so that a resume with other flags gets its own ten tries
            raise Stalled(f"{MAX_IDLE_STEPS} steps in a row had nothing to learn from: {self._reason}", status=1)

    def state_dict(self) -> dict[str, Any]:
        return {"idle_steps": self.idle_steps, "reason": self._reason}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.idle_steps = state_dict["idle_steps"]
        self._reason = state_dict["reason"]


def _why_idle(report: StepReport) -> str:
    if not report.sampled:
        return "no prompt left room for the budget in the context window; lower --budget.tokens"
    if not report.idle:
        return "every gradient was non-finite; lower --optim.lr"
    if np.isnan(right := accuracy(report.sampled)):
        return "the task gave no reply a score; look at its function with `lit-reason check`"
    stopped = np.mean([rollout.stopped for group in report.sampled for rollout in group.rollouts])
    if right == 0 and stopped < 0.5:
        return "every answer was wrong and most rollouts were cut off; raise --budget.tokens"
    if right == 0:
        return "every answer was wrong; use easier problems, a stronger model or --prompt.example, or check --task"
    if right == 1:
        return "every answer was right; use harder problems or lower --budget.tokens"
    return "each group's rollouts all did equally well; raise --rollout.group_size or --rollout.temperature"
