"""How callbacks read a step and log what they find."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.records import StepReport


def log_metrics(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Log under the number of steps done. `self.log` would count from 0, and drop the validation before step 1."""
    values = {name: float(value) for name, value in metrics.items()}
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()})
    trainer.logged_metrics.update({name: trainer.callback_metrics[name] for name in values})
    for logger in StepRecorder.of(trainer).loggers(trainer):
        logger.log_metrics(values, step=trainer.global_step)


def validated(trainer: Trainer, name: str) -> float:
    """What the latest validation logged as `val/NAME`."""
    return trainer.callback_metrics[f"val/{name}"].item()


def log_results(module: LightningModule, results: Mapping[str, float]) -> None:
    """An evaluation's metrics, which are the same on every rank."""
    trainer = module.trainer
    metrics = {f"{'test' if trainer.testing else 'val'}/{name}": value for name, value in results.items()}
    if trainer.state.fn == TrainerFn.FITTING:
        return log_metrics(trainer, metrics)
    StepRecorder.of(trainer).metrics.log_metrics(metrics, trainer.global_step)
    # `validate` returns only what went through Lightning's own logging. With these two options it neither warns nor
    # reduces the tensors, which are on the CPU, where NCCL would refuse them.
    exact = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
    module.log_dict(exact, reduce_fx="max", sync_dist=True, rank_zero_only=True)


class StepWatcher(Callback):
    """A callback that reads each step's report."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        log_metrics(trainer, self.watch(outputs["report"]))

    def watch(self, report: StepReport) -> dict[str, float]:
        """The metrics to log for this step."""
        raise NotImplementedError
