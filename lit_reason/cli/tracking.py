"""Tying Lightning's W&B logger to a run folder."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger

from lit_reason.callbacks.wandb_tables import WandbTables, log_curve
from lit_reason.errors import UserError
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def connect_wandb(trainer: Trainer, run: RunFolder, config: dict[str, Any]) -> None:
    """Called on rank 0, once the folder is known and before the logger starts."""
    if logger := _start(trainer.loggers, run, config):
        trainer.callbacks.append(WandbTables(logger, run))  # type: ignore[attr-defined]


def log_scaling(loggers: Sequence[Logger], run: RunFolder) -> None:
    if logger := _start(loggers, run, yaml.safe_load(run.config.read_bytes())):
        log_curve(logger, run)
        logger.experiment.finish()


def _start(loggers: Sequence[Logger], run: RunFolder, config: dict[str, Any]) -> WandbLogger | None:
    logger = next((logger for logger in loggers if isinstance(logger, WandbLogger)), None)
    if logger is None:
        return None
    import wandb

    options = logger._wandb_init  # the logger was built before the folder was known, and has no setters
    options["id"] = _lasting_id(run, options["id"] or os.environ.get("WANDB_RUN_ID"))
    options["name"] = options["name"] or os.environ.get("WANDB_NAME") or run.path.name
    options.setdefault("job_type", run.status()["command"])
    if options["dir"] in (".", None):
        options["dir"] = os.environ.get("WANDB_DIR") or str(run.path)
    if options["project"] == "lightning_logs":
        options["project"] = "lit-reason"
    if os.environ.get("WANDB_SWEEP_ID"):  # the agent decides these, and W&B warns if they are given
        options |= {"id": None, "project": None}
    try:
        options["mode"] = "offline" if logger._offline else _mode(options.get("mode"))
        options["resume"] = None if options["mode"] == "offline" else options["resume"]
        logger.log_hyperparams(config)
    except wandb.errors.Error as error:
        raise UserError(f"W&B could not start ({error}): mend that, or set WANDB_MODE=offline") from error
    return logger


def _lasting_id(run: RunFolder, given: str | None) -> str:
    """An id from a sweep agent or the user is kept in the folder, so that a resume by hand finds it too."""
    kept = run.path / "wandb" / "id"
    if given:
        replace_file(kept, given)
    return kept.read_text("utf-8").strip() if kept.is_file() else run.id


def _mode(asked: str | None) -> str:
    """Online only with a key at hand: W&B would otherwise stop the run to ask for one."""
    import wandb

    mode = asked or wandb.setup().settings.mode
    if mode != "online" or wandb.login(prompt=False, verify=False):
        return "offline" if mode == "dryrun" else mode
    log.warning("There is no W&B login, so it logs offline. `wandb sync` can upload the run later.")
    return "offline"
