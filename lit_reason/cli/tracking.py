"""Tying Lightning's W&B logger to a run folder."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_reason.storage.run_folder import RunFolder


def connect_wandb(trainer: Trainer, run: RunFolder, config: dict[str, Any]) -> None:
    """Called on rank 0, once the folder is known and before the logger starts."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_hyperparams(config)
