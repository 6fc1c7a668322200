"""How callbacks read a step and log what they find."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from lit_reason.records import StepReport


def log_metrics(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Log under the number of steps done. `self.log` would count from 0, and drop the validation before step 1."""
    values = {name: float(value) for name, value in metrics.items()}
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()})
    trainer.logged_metrics.update({name: trainer.callback_metrics[name] for name in values})
    for logger in _loggers(trainer):
        logger.log_metrics(values, step=trainer.global_step)


def validated(trainer: Trainer, name: str) -> float:
    """What the latest validation logged as `val/NAME`."""
    return trainer.callback_metrics[f"val/{name}"].item()


def save_metrics(trainer: Trainer) -> None:
    for logger in _loggers(trainer):
        logger.save()


def _loggers(trainer: Trainer) -> list[Logger]:
    """The user's, and the run folder's `metrics.csv` if it is not among them."""
    module: Any = trainer.lightning_module
    return list(dict.fromkeys([*trainer.loggers, module.metrics_file]))


class StepWatcher(Callback):
    """A callback that reads each step's report."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        log_metrics(trainer, self.watch(outputs["report"]))

    def watch(self, report: StepReport) -> dict[str, float]:
        """The metrics to log for this step."""
        raise NotImplementedError
