"""W&B: tying Lightning's logger to a run folder, and the tables that it gets besides the metrics."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger

from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.metrics import stored_names, summarise
from lit_reason.analysis.runs import read_curve
from lit_reason.callbacks.recorder import sample_rollouts
from lit_reason.errors import UserError
from lit_reason.storage.evaluation import evaluation_folders, read_evaluation
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_EVERY_STEPS = 10
_ROWS_OF_A_SET = 100  # the run folder has them all


class WandbTables(Callback):
    """On rank 0 only. It also ends the W&B run. Of `private` data, it logs no table that holds text."""

    def __init__(self, logger: WandbLogger, run: RunFolder, private: bool) -> None:
        self.logger, self.run = logger, run
        self.private = private

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        step = trainer.global_step
        if not self.private and (step in (1, trainer.max_steps) or step % _EVERY_STEPS == 0):
            rows = [{"step": step, **row} for row in sample_rollouts(outputs["report"])]
            _log_table(self.logger, "rollouts", rows, step)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if evaluation_folders(self.run.path):
            evaluation = read_evaluation(self.run.path)
            _, sets = summarise(evaluation)
            summaries = [{"set": name, **_flat(stored_names(vars(each).items()))} for name, each in sets.items()]
            samples = [
                {"set": name, **asdict(row)} for name, rows in evaluation.sets.items() for row in rows[:_ROWS_OF_A_SET]
            ]
            _log_table(self.logger, "evaluation/summary", summaries, evaluation.settings.step)
            _log_table(self.logger, "evaluation/samples", [] if self.private else samples, evaluation.settings.step)
        self.logger.experiment.finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.logger.experiment.finish(exit_code=1)


def connect_wandb(trainer: Trainer, run: RunFolder, private: bool) -> None:
    """Called on rank 0, once the folder is known and before the logger starts."""
    if logger := _start(trainer.loggers, run, private):
        trainer.callbacks.append(WandbTables(logger, run, private))  # type: ignore[attr-defined]


def log_scaling(loggers: Sequence[Logger], run: RunFolder) -> None:
    if logger := _start(loggers, run):
        _log_table(logger, "scale", [_flat(vars(point)) for point in read_curve(run.path)], None)
        logger.experiment.finish()


def _start(loggers: Sequence[Logger], run: RunFolder, private: bool = False) -> WandbLogger | None:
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
    if private:  # W&B uploads all that is printed, and a warning may quote a problem
        options["settings"] = dict(options.get("settings") or {}) | {"console": "off"}
    if os.environ.get("WANDB_SWEEP_ID"):  # the agent decides these, and W&B warns if they are given
        options |= {"id": None, "project": None}
    try:
        options["mode"] = "offline" if logger._offline else _mode(options.get("mode"))
        options["resume"] = None if options["mode"] == "offline" else options["resume"]
        logger.log_hyperparams(yaml.safe_load(run.config.read_bytes()))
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


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """The plain values, and three columns for each estimate."""
    row: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, Estimate):
            row |= {name: value.value, f"{name}_low": value.low, f"{name}_high": value.high}
        elif isinstance(value, str | int):
            row[name] = value
    return row


def _log_table(logger: WandbLogger, name: str, rows: Sequence[dict[str, Any]], step: int | None) -> None:
    if rows:
        logger.log_table(name, list(rows[0]), [list(map(_cell, row.values())) for row in rows], step=step)


def _cell(value: Any) -> Any:
    """A line for each problem of a prompt: W&B refuses a column of lists whose items differ in type."""
    return "\n".join("" if item is None else str(item) for item in value) if isinstance(value, list) else value
