"""`fit`, `validate` and `test`: Lightning's loops over the module, in a run folder."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ProgressBar

from lit_reason.callbacks.signals import SignalListener
from lit_reason.callbacks.stage_bar import StageBar
from lit_reason.config import Config
from lit_reason.module import ReasoningModule
from lit_reason.preparing import check_sampler
from lit_reason.ranks import Ranks
from lit_reason.runs.flags import changed_results
from lit_reason.storage.run_folder import RunFolder
from lit_reason.strategies import CheckpointFile
from lit_reason.workflows.folders import disk_errors, open_folder, save_config
from lit_reason.workflows.machine import checked_llm, make_trainer
from lit_reason.workflows.tracking import connect_wandb

log = logging.getLogger(__name__)


def run_stage(config: Config, stage: str) -> RunFolder | None:
    """Only rank 0 gets the folder."""
    module, trainer = build(config, stage)
    with opened(module, trainer, stage):
        run_loop(module, trainer, stage)
    return module.run if trainer.is_global_zero else None


def build(config: Config, stage: str, first: Sequence[Callback] = ()) -> tuple[ReasoningModule, Trainer]:
    """Nothing is loaded or written yet. `first` are callbacks that come before all others."""
    seed_everything(config.data.seed, workers=True, verbose=False)
    check_sampler(config, stage)
    module = ReasoningModule(config)
    llm, flags = checked_llm(config, stage, module.llm), config.trainer
    callbacks = [*first, *listed(flags["callbacks"]), SignalListener(llm.ranks), config.objective]
    if llm.stages.shown:
        callbacks.append(StageBar(llm.stages, config.task.name))
    if flags["enable_checkpointing"] is not False:
        callbacks.append(config.checkpoint)
    return module, make_trainer(
        config,
        stage,
        callbacks=callbacks,
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),  # a user's own
        logger=[module.recorder.metrics, *listed(flags["logger"])],
        plugins=[CheckpointFile(), *listed(flags["plugins"])],
        limit_val_batches=flags["limit_val_batches"] if config.data.eval_sets else 0,
    )


def run_loop(module: ReasoningModule, trainer: Trainer, stage: str) -> None:
    config = module.config
    options = {} if stage == "fit" else {"verbose": False}
    with disk_errors(module.run), config.sampler:  # so a run that stops saves first, and then sees to its server
        getattr(trainer, stage)(module, datamodule=config.data, ckpt_path=config.checkpoint_path, **options)


@contextmanager
def opened(module: ReasoningModule, trainer: Trainer, stage: str) -> Iterator[None]:
    """The run's folder is held inside the block, and is marked as finished if that ends well."""
    try:
        Ranks.on_first(lambda: _open_run(module, trainer, stage) if trainer.is_global_zero else None)
        yield
        if trainer.is_global_zero:
            module.run.mark(stage, finished=True)
    finally:
        RunFolder.release()


def _open_run(module: ReasoningModule, trainer: Trainer, stage: str) -> None:
    """On rank 0: take up this run's own folder again, or claim a new one."""
    config, run, kept_step = open_folder(module.config, stage, training=stage == "fit")
    module.config = config
    module.recorder.take(run, kept_step)
    start, describes_run = config.start, True
    if start and stage == "fit":
        done = start.step >= trainer.max_steps
        limit = "--methods.steps" if start.step >= config.last_step else "--trainer.max_steps"
        log.info(f"Resuming after step {start.step}{f': raise {limit} to train on' if done else ''}.")
        # If nothing will be made, config.yaml goes on describing what was.
        describes_run = kept_step is None or not (done and (start.validated or not trainer.limit_val_batches))
        # Training it on under other settings makes another model, which must not replace the only copy of this one.
        changed = not all(name.startswith("--trainer.") for name in changed_results(start.config, config.as_dict()))
        if describes_run and kept_step is not None and changed and not run.is_unfinished("fit"):
            run.keep_checkpoint("last", start.step)
    if describes_run:
        run.mark(stage, finished=False)
        save_config(config, run)
    connect_wandb(trainer, run, config.data.is_private)


def listed(value: Any) -> list[Any]:
    """One of Lightning's arguments that take an object, a list of them, or a bool."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]
