"""The devices of a command. Lightning finds them and starts the ranks, also where nothing is trained."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_reason.callbacks.signals import end_other_ranks, listening
from lit_reason.config import Config
from lit_reason.errors import UserError, require
from lit_reason.llm import LLM
from lit_reason.preflight import fitting, memory
from lit_reason.preparing import check_sampler, prepare
from lit_reason.records import Problem
from lit_reason.runs.changes import require_same_weights
from lit_reason.runs.start import warn_of_another_split
from lit_reason.sampling.sampler import Workload
from lit_reason.step.episodes.workers import keeping_tools
from lit_reason.strategies import ShardedStrategy, check_trainer, compute_type
from lit_reason.tasks import AgreeTask, Task
from lit_reason.workflows.references import starting_replies
from lit_reason.workflows.trainer_flags import settle_trainer_flags


def checked_llm(config: Config, stage: str, llm: LLM | None = None, may_sample: bool = True) -> LLM:
    """Open the model and read the data. Nothing is loaded or written yet, unless `agree` has to sample references."""
    check_sampler(config, stage)
    llm = llm or config.open_llm()
    config.data.starting_replies = partial(_starting_replies, config, stage) if may_sample else None
    prepare(config, llm, stage)
    name, data = str(config.policy.name), config.data
    if config.start:
        require_same_weights(config.start.config, config.start.made_by, name, llm.made_by)
        config.start.warn_of_another_model(config.policy)
    if config.start and stage == "fit":
        require(
            config.start.step <= config.last_step,
            f"the checkpoint has trained for {config.start.step} steps, and these methods end after "
            f"{config.last_step}: to go on with RL, use --config brevity in place of recommended",
        )
        config.start.check_resumable(config.policy, config.optim)
    if data.holdout:
        warn_of_another_split(name, data.holdout.by, data.group_column)
    return llm


def _starting_replies(config: Config, stage: str, problems: list[Problem], task: AgreeTask) -> list[list[str]]:
    machine = Machine.of(config, stage)
    return starting_replies(config, machine.device, machine.dtype, problems, task)


def make_trainer(config: Config, stage: str, **arguments: Any) -> Trainer:
    try:
        trainer = Trainer(**settle_trainer_flags(config.trainer) | arguments)
    except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
        raise UserError(f"the --trainer flags cannot be used: {error}") from error
    check_trainer(trainer, config.optim, config.sampler, config.rollout.lag if stage == "fit" else 0)
    return trainer


@dataclass(frozen=True)
class Machine:
    trainer: Trainer  # it runs no loop

    @classmethod
    def of(cls, config: Config, stage: str) -> Self:
        return cls(make_trainer(config, stage, callbacks=[], logger=False, enable_checkpointing=False))

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def dtype(self) -> torch.dtype:
        return compute_type(self.trainer)

    @property
    def world_size(self) -> int:
        return self.trainer.num_devices * self.trainer.num_nodes

    @property
    def sharded(self) -> bool:
        return isinstance(self.trainer.strategy, ShardedStrategy)

    @property
    def is_first(self) -> bool:
        return self.trainer.is_global_zero

    def hardware(self) -> memory.Hardware:
        return fitting.this_machine(self.device, self.dtype, self.world_size, self.trainer.num_devices)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Inside the block every rank runs, and they can work together."""
        strategy = self.trainer.strategy
        strategy.connect(LightningModule())
        if strategy.launcher:
            strategy.launcher.launch(lambda: None, trainer=self.trainer)
        strategy.setup_environment()
        try:
            yield
        except BaseException as error:
            end_other_ranks(self.trainer, error)
            raise

    @contextmanager
    def running(self, llm: LLM, task: Task, logs: Path) -> Iterator[LLM]:
        """The model with its weights on these devices. A stop signal then ends the work at its next safe point."""
        strategy = self.trainer.strategy
        mesh = strategy.device_mesh["data_parallel"] if isinstance(strategy, ShardedStrategy) else None
        # The longest rollout is left open, so that a server which is started for one evaluation serves them all.
        llm.sampler.workload = Workload(folder=logs, ranks=llm.ranks)
        with llm.sampler, closing(task.grader), keeping_tools():
            loaded = llm.loaded(self.device, self.dtype, mesh)
            with listening(llm.ranks, self.trainer):
                yield loaded
                llm.ranks.raise_if_signalled()
