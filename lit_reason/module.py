"""The LightningModule: the order of a step."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.callbacks.cleanup import Cleanup
from lit_reason.callbacks.clock import StepClock
from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.callbacks.reporting import log_metrics, log_results
from lit_reason.callbacks.stalls import StallGuard
from lit_reason.callbacks.step_size import StepSize
from lit_reason.config import SETTINGS, Config
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.evaluation.evaluator import evaluate
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.methods.method import Experience, method_at
from lit_reason.methods.step import Step
from lit_reason.model.policy import Policy
from lit_reason.model.shards import whole
from lit_reason.preparing import check_learning, check_sampler, prepare
from lit_reason.records import StepPrompts, StepReport
from lit_reason.runs.lineage import Lineage
from lit_reason.settings import PolicySettings
from lit_reason.step.episodes.workers import close_tools
from lit_reason.step.head_start import lag_for
from lit_reason.step.lag import Lag
from lit_reason.step.learner import Learner
from lit_reason.step.optimizer import Updater, build_optimizer, check_optimizers, peak_rate, restore, to_store
from lit_reason.storage.checkpoint_file import FORMAT_VERSION, VERSION_KEY, attach_shards, read_checkpoint
from lit_reason.storage.run_folder import RunFolder
from lit_reason.stored_config import checkpoint_arguments, config_of, recipe_arguments
from lit_reason.strategies import check_trainer, compute_type
from lit_reason.tasks import Task

_ON_THE_BAR = ("train/accuracy", "train/tokens_per_problem", "train/reward")


class ReasoningModule(LightningModule):
    """Policy and reference, trained by GRPO steps. No weights are loaded before `configure_model`.

    `policy` is a Hub id or a folder. Every other argument is a field of `Config`, such as `task`, `rollout` or `loss`.
    `tools`, `environment_factory` and `max_turns` make replies episodes. The first two are as TRL takes them.
    `output` is the run folder, by default runs/fit or runs/validate under the trainer's `default_root_dir`.
    """

    policy: Policy

    def __init__(
        self, policy: str | os.PathLike[str] | PolicySettings | Config, *, lora_rank: int | None = None, **groups: Any
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config = policy if isinstance(policy, Config) else config_of(policy, lora_rank, groups)
        self.recorder = StepRecorder()
        self.step_size = StepSize()
        self.lineage = Lineage()
        self._llm = self.config.open_llm()
        self._cleanup = Cleanup(self._release)
        self._lag: Lag | None = None
        self._open = ExitStack()  # what must end with a run, such as a server that was started for it
        self._loaded_as: tuple[Any, ...] = ()
        self._trained = False
        self._sets_rate = False
        self._has_stepped = False
        self._resumed: dict[str, Any] = {}

    @classmethod
    def from_recipe(cls, recipes: str | Sequence[str], policy: Any = None, **arguments: Any) -> Self:
        """A module with a recipe's settings, but for `data` and `trainer`. Each argument replaces its whole group."""
        return cls(**recipe_arguments(recipes, arguments | {"policy": policy}))

    @property
    def llm(self) -> LLM:
        """The policy as it is now."""
        return replace(self._llm, limits=self.config.budget.limits, step=self.global_step)

    @property
    def task(self) -> Task:
        return self.config.task

    @property
    def run(self) -> RunFolder:
        return self.recorder.run

    # A step

    def training_step(self, batch: StepPrompts) -> dict[str, StepReport]:
        config, stages, started = self.config, self._llm.stages, time.perf_counter()
        stages.take_times()
        step = Step(self.llm, batch.prompts, config.data, config, self.trainer.max_steps, self._lag)
        method, _ = method_at(config.phases, batch.step)
        step.calibrate()
        budget = config.budget.current
        experience = method.experience(step)
        report = experience.report(step, budget)
        if method.on_policy:
            config.budget.update(experience.sampled)
        step.sample_ahead(experience.drawn)
        entropies, metrics = self._learn(experience, budget)
        StepClock.count_step(self.trainer)
        for each in self.trainer.lr_scheduler_configs:
            self.lr_scheduler_step(each.scheduler, None)
        metrics |= report.metrics | stages.take_times() | {"time/step": time.perf_counter() - started}
        self.log_dict({name: metrics[name] for name in _ON_THE_BAR if name in metrics}, prog_bar=True, logger=False)
        log_metrics(self.trainer, metrics)
        return {"report": replace(report, entropies=entropies, metrics=metrics)}

    def _learn(self, experience: Experience, budget: int) -> tuple[dict[tuple[int, int], np.ndarray], dict[str, float]]:
        config, group = self.config, self.trainer.optimizers[0].param_groups[0]
        method, done = method_at(config.phases, self.global_step)
        optim = method.optim(config.optim)
        if self._sets_rate and not self.trainer.lr_scheduler_configs:
            present = group["lr"] if self._has_stepped else None
            peak = peak_rate(optim, self.policy, method.usual_rates)
            group["lr"] = self.step_size.next_rate(optim, done + 1, peak, present)
        self._has_stepped = True
        rate = float(group["lr"])
        learner = Learner(
            Updater(self, optim.max_grad_norm),
            self.policy,
            method.loss(config.loss),
            optim,
            config.rollout.temperature,
            self._llm.ranks,
            self._llm.stages,
            config.sampler.max_gap,
            self.global_step + 1,
            self._lag.weights_of if self._lag else None,
            self.step_size.expected_kl(rate),
        )
        entropies, metrics = learner.learn(experience.to_learn, budget)
        if "train/step_kl" in metrics:
            self.step_size.update(rate, metrics["train/step_kl"])
        return entropies, metrics | {"train/lr": rate}

    # An evaluation

    def validation_step(self, batch: object) -> None:
        """The one batch is the whole evaluation, which streams."""
        trainer, llm = self.trainer, self.llm
        if self._lag:
            self._lag.stop() if trainer.should_stop else self._lag.pause()
        if trainer.state.fn != TrainerFn.FITTING and trainer.ckpt_path:
            llm = replace(llm, checkpoint=Path(trainer.ckpt_path))
        suite = Suite.of(self.config.data, self.config.own_parts, trainer.max_steps)
        self._validated = evaluate(llm, suite, self.run.evaluation(self.global_step)).metrics or {}

    def on_validation_epoch_end(self) -> None:
        log_results(self, self._validated)
        method, done = method_at(self.config.phases, self.global_step)
        rising = self.step_size.is_rising(method.optim(self.config.optim).adapts, done)
        is_last = self.global_step >= sum(each.steps or 0 for each in self.config.phases[:-1])
        if self.trainer.state.fn == TrainerFn.FITTING and is_last and not rising:
            self.config.plateau.update(self.trainer, self._validated)

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    # Setting up

    def configure_callbacks(self) -> list[Callback]:
        """Whatever the trainer lacks. A budget, pass ratio, entropy logger or plateau that it has replaces ours."""
        given: list[Any] = self.trainer.callbacks  # type: ignore[attr-defined]
        theirs: Any = {name: each for name, kind in SETTINGS.items() for each in given if isinstance(each, kind)}
        config = self.config = replace(self.config, **theirs)
        kinds = [
            StepClock(),
            StallGuard(),
            config.objective,
            config.budget,
            config.pass_ratio,
            config.entropy,
            config.plateau,
        ]
        lacking = [callback for callback in kinds if not any(isinstance(each, type(callback)) for each in given)]
        return lacking + [own for own in (self.recorder, self.step_size, self._cleanup) if own not in given]

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        data, stage = trainer.datamodule, TrainerFn(stage).value
        require(isinstance(data, ProblemDataModule), f"there are no problems: give trainer.{stage} a ProblemDataModule")
        missing = ", ".join(type(each).__name__ for each in ReasoningModule.configure_callbacks(self))
        require(not missing, f"{missing} must be among the callbacks: return super().configure_callbacks() too")
        config = self.config = replace(self.config, data=data)
        check_trainer(trainer, config.optim, config.sampler, config.rollout.lag if stage == "fit" else 0)
        check_sampler(config, stage)
        prepare(config, self.llm, stage)
        if self._trained:
            data.keep_split(self.lineage.holdout)
        if stage == "fit":
            if config.phases[-1].steps and not 0 <= trainer.max_steps <= config.last_step:
                trainer.fit_loop.epoch_loop.max_steps = config.last_step
            check_learning(config, trainer.max_steps)
        if not config.written:  # else the command has opened the folder
            folder = Path(config.output or Path(trainer.default_root_dir, "runs", stage)).expanduser()
            self.recorder.open_new(folder, stage, config.as_yaml())
        self.recorder.share()
        self._open.enter_context(config.sampler)
        config.sampler.workload = replace(config.sampler.workload, folder=self.run.path)

    def configure_model(self) -> None:
        mesh = None if self.device_mesh is None else self.device_mesh["data_parallel"]
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        device, dtype = self.trainer.strategy.root_device, compute_type(self.trainer)
        if fitting or self._loaded_as[:3] != (device, dtype, mesh is None):
            self._load(device, dtype, mesh, fitting or self._trained, fitting and self.config.needs_reference)

    def _load(self, device: torch.device, dtype: torch.dtype, mesh: Any, learns: bool, reference: bool) -> None:
        """A policy that was loaded for another device or purpose is loaded again, and keeps what it has learned."""
        wanted = (device, dtype, mesh is None, learns, reference)
        if not self.config.sampler.needs_weights or self._loaded_as == wanted:
            return
        trained = self.policy.trained_parameters() if self._trained else {}
        kept = {name: whole(weight.detach()) for name, weight in trained.items()}
        self.unload()  # two policies would not fit
        self._llm = self._llm.loaded(device, dtype, mesh, learns=learns, reference=reference)
        self.policy = self._llm.policy
        self._loaded_as = wanted
        if kept:
            self.policy.load_trained_state(kept)

    def unload(self) -> None:
        """Let go of the weights. Lightning ties the module to its callbacks and data, which may outlive it."""
        self.policy = None  # type: ignore[assignment]
        self._llm = replace(self._llm, weights=None)
        self._loaded_as = ()

    def configure_optimizers(self) -> Any:
        """Override this for your own, over `self.policy.trained_parameters()`. A scheduler is stepped once a step."""
        self._sets_rate = True
        return build_optimizer(self.config.optim, self.policy)

    def on_fit_start(self) -> None:
        check_optimizers(self.trainer, self.config.optim, self._sets_rate)
        restore(self.trainer, self.policy, self._resumed)
        self._resumed = {}
        self._has_stepped = False
        self._trained = True
        self._llm = replace(self._llm, checkpoint=None)
        self.lineage = Lineage.of_training(self.llm, self.config.data, self.config.own_parts, self.config.as_dict())
        if not self.global_step:
            self.config.data.origin = 0, 0
        if self.config.rollout.lag:
            self._lag = lag_for(self.llm.collector(self.task, self.config.data.tasks), self._llm.serving)

    def _release(self, error: BaseException | None = None) -> None:
        """End a server that was started for this run, or put back one that was not."""
        lag, self._lag = self._lag, None
        with self._open:
            close_tools()
            if lag:
                lag.abandon(error) if error else lag.stop()

    def teardown(self, stage: str) -> None:
        self._release()
        self.task.grader.close()
        if not self.config.written and self.trainer.is_global_zero:
            self.run.mark(TrainerFn(stage).value, finished=True)

    # Checkpoints

    def state_dict(self, *args: Any, keep_vars: bool = False, **kwargs: Any) -> Any:
        """Only what is trained: the frozen weights and the reference are loaded again from their source."""
        if not self._loaded_as:
            return {}
        return self.policy.trained_parameters() if keep_vars else self.policy.trained_state()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.policy.load_trained_state(state_dict)
        self._trained = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[VERSION_KEY] = FORMAT_VERSION
        checkpoint |= self.lineage.to_store(self.llm, self.config.data, self.config.as_dict())
        if checkpoint.get("optimizer_states"):
            checkpoint |= to_store(self.trainer.optimizers[0], self.policy)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        attach_shards(checkpoint, self.trainer.ckpt_path)  # a user's own Trainer has read only the file
        resuming, config = self.trainer.state.fn == TrainerFn.FITTING, self.config
        self.lineage = Lineage.read(checkpoint, self.trainer.ckpt_path, self._llm, warn=not resuming)
        config.data.keep_split(self.lineage.holdout)
        if resuming:
            self._resumed = checkpoint
            now = Lineage.of_training(self.llm, config.data, config.own_parts, config.as_dict())
            now.resume(checkpoint, self.trainer.callbacks)  # type: ignore[attr-defined]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = "cpu", **arguments: Any) -> Self:  # type: ignore[override]
        """The module with its trained weights. Arguments, such as a task from a notebook, replace the stored ones."""
        path = Path(checkpoint_path).expanduser()
        checkpoint = read_checkpoint(path)
        module = cls(**checkpoint_arguments(checkpoint, arguments))
        module._llm = replace(module._llm, checkpoint=path)
        module._load(torch.device(map_location or "cpu"), torch.float32, None, learns=True, reference=False)
        module.load_state_dict(checkpoint["state_dict"])
        module.lineage = Lineage.read(checkpoint, path, module._llm, warn=True)
        return module
