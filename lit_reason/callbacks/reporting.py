"""How callbacks read a step and log what they find."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.records import StepReport


def log_metrics(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Log under the number of steps done. `self.log` would count from 0, and drop the validation before step 1."""
    values = {name: float(value) for name, value in metrics.items()}
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()})
    for logger in trainer.loggers:
        logger.log_metrics(values, step=trainer.global_step)


class StepWatcher(Callback):
    """A callback that reads each step's report."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        log_metrics(trainer, self.watch(trainer, outputs["report"]))

    def watch(self, trainer: Trainer, report: StepReport) -> dict[str, float]:
        """The metrics to log for this step."""
        raise NotImplementedError
