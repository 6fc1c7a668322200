"""The LightningModule: the order of a step."""

import functools
import logging
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
import yaml
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.callbacks.budget import CALIBRATION_GROUP_SIZE, BudgetEnforcer
from lit_reason.callbacks.cleanup import Cleanup
from lit_reason.callbacks.clock import StepClock
from lit_reason.callbacks.entropy import EntropyLogger
from lit_reason.callbacks.objective import Objective
from lit_reason.callbacks.pass_ratio import PassRatioEMA
from lit_reason.callbacks.plateau import Plateau
from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.callbacks.reporting import log_metrics, save_metrics
from lit_reason.callbacks.stalls import StallGuard
from lit_reason.callbacks.step_size import StepSize
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.grading.grader import Grader
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.lineage import Lineage
from lit_reason.model.policy import Policy
from lit_reason.model.shards import whole
from lit_reason.ranks import Ranks
from lit_reason.records import EvalPrompt, Group, StepPrompts, StepReport
from lit_reason.rl.advantages import Advantage
from lit_reason.rl.filters import GroupFilter
from lit_reason.rl.losses import Loss
from lit_reason.rl.revisers import Reviser
from lit_reason.rl.rewards import Reward, reward_parts
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Sampler, Sampling, Workload
from lit_reason.settings import OptimSettings, PolicySettings, RolloutSettings
from lit_reason.step.collector import Collector
from lit_reason.step.evaluator import Evaluator, evaluation_settings
from lit_reason.step.forcing import NEEDS_TOKENS
from lit_reason.step.lag import Lag
from lit_reason.step.learner import Learner
from lit_reason.step.optimizer import Updater, build_optimizer, load_optimizer_state, optimizer_state, peak_rate
from lit_reason.step.outcomes import outcome_metrics, reward_metrics
from lit_reason.step.prompting import connect
from lit_reason.step.workload import longest_prompt
from lit_reason.storage.checkpoint_file import FORMAT_VERSION, VERSION_KEY, attach_shards, read_checkpoint
from lit_reason.storage.metrics_file import MetricsFile
from lit_reason.storage.run_folder import RunFolder
from lit_reason.stored_config import arguments_from, config_of
from lit_reason.strategies import check_trainer, compute_type
from lit_reason.tasks.choosing import AnyTask, make_task

log = logging.getLogger(__name__)

_ON_THE_BAR = ("train/accuracy", "train/tokens_per_problem", "train/reward")


class ReasoningModule(LightningModule):
    """Policy and reference, trained by GRPO steps. No weights are loaded before `configure_model`.

    `policy` is a Hub id or a folder, and `output` the run folder, by default runs/fit or runs/validate under the
    trainer's `default_root_dir`. Every other argument is the group of flags with its name. The three callbacks and
    the data may be given to the trainer in place of here.
    """

    policy: Policy
    data: ProblemDataModule
    sizes_sampler = True  # the sampler is told how long the data's rollouts can be
    eval_sample: Any = None  # in evaluations it takes the place of the sampler's `sample`

    def __init__(
        self,
        policy: str | os.PathLike[str] | PolicySettings,
        *,
        task: AnyTask = "math",
        lora_rank: int | None = None,
        rollout: RolloutSettings | None = None,
        optim: OptimSettings | None = None,
        prompt: PromptFormat | None = None,
        sampler: Sampler | None = None,
        grader: Grader | None = None,
        reviser: Reviser | None = None,
        filter: GroupFilter | None = None,
        reward: Reward | None = None,
        advantage: Advantage | None = None,
        loss: Loss | None = None,
        budget: BudgetEnforcer | None = None,
        pass_ratio: PassRatioEMA | None = None,
        entropy: EntropyLogger | None = None,
        plateau: Plateau | None = None,
        data: ProblemDataModule | None = None,
        output: str | os.PathLike[str] | None = None,
        run: RunFolder | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        policy = policy if isinstance(policy, PolicySettings) else PolicySettings(os.fspath(policy))
        policy = replace(policy, name=str(policy.name))  # a checkpoint cannot hold a Path
        self.policy_settings = policy if lora_rank is None else replace(policy, lora_rank=lora_rank)
        self.rollout, self.optim = rollout or RolloutSettings(), optim or OptimSettings()
        self.reviser, self.filter, self.reward = reviser or Reviser(), filter or GroupFilter(), reward or Reward()
        self.advantage, self.loss = advantage or Advantage(), loss or Loss()
        self.budget, self.pass_ratio = budget or BudgetEnforcer(), pass_ratio or PassRatioEMA()
        self.entropy, self.task, sampler = entropy or EntropyLogger(), make_task(task), sampler or BuiltinSampler()
        self.plateau, self.step_size = plateau or Plateau(), StepSize()
        self.task.grader = grader or self.task.grader
        self.source, encoder = connect(str(policy.name), prompt or PromptFormat(), sampler)
        self.collector = Collector(encoder, sampler, self.task)
        self.ranks, self.stages = self.collector.ranks, self.collector.stages
        self.lag, self._sampler_kept = Lag(self.collector, self.serving), ExitStack()
        self.sampling = Sampling(self.rollout.temperature, self.rollout.top_p, self.source.stop_ids)
        self.run, self._output, self._opens_folders = run or RunFolder(Path()), output, run is None
        self.metrics_file: Any = MetricsFile(self.run)
        self.config_text: str | None = None  # the command line's, which checkpoints hold in place of our own
        self.checkpoint: str | None = None  # where the weights came from
        self.lineage = Lineage(self)
        self._given_data, self._evaluating = data, ExitStack()
        self._loaded_as: tuple[Any, ...] = ()
        self._trained = self._warms_up = False
        self._resumed: dict[str, Any] = {}

    # A step

    def training_step(self, batch: StepPrompts) -> dict[str, StepReport]:
        started = time.perf_counter()
        self.stages.take_times()
        self.calibrate()
        report = self.experience(batch, self.rollout.max_rounds if self.rollout.dynamic_sampling else 1)
        self.budget.update(report.sampled)
        if self.rollout.lag and batch.step + 1 != self.trainer.max_steps:
            self._sample_ahead(batch.step, report)
        entropies, metrics = self._learn(report)
        StepClock.count_step(self.trainer)
        for each in self.trainer.lr_scheduler_configs:
            self.lr_scheduler_step(each.scheduler, None)
        metrics |= report.metrics | self.stages.take_times() | {"time/step": time.perf_counter() - started}
        self.log_dict({name: metrics[name] for name in _ON_THE_BAR if name in metrics}, prog_bar=True, logger=False)
        log_metrics(self.trainer, metrics)
        return {"report": replace(report, entropies=entropies, metrics=metrics)}

    def experience(self, batch: StepPrompts, rounds: int) -> StepReport:
        """Sample, grade, revise, filter, reward and take advantages: all of a step but for the learning."""
        budget, count, drawn = self.budget.current, len(batch.prompts), list[Group | None]()
        sample, revised = self.lag.sample if self.rollout.lag else None, list[Group]()
        with self.lag.serving(batch.step) if self.rollout.lag else self.serving():
            for number in range(rounds):
                prompts = self.data.prompts(batch.step, stream=number) if number else batch.prompts
                self.collector.progress = batch.step, self.collector.progress[1]
                drawn += self.collector.collect(
                    prompts, self.rollout.group_size, self.budget.training_limit, self.sampling, sample=sample
                )
                sampled = [group for group in drawn if group]
                revised += self.collector.revise(sampled[len(revised) :], self.reviser, budget, self.sampling)
                kept = [group for group in revised if not self.rollout.dynamic_sampling or self.filter(group)][:count]
                if len(kept) == count:
                    break
        if skipped := len(drawn) - len(sampled):
            log.warning(f"Skipped {skipped} of {len(drawn)} prompts that leave no room for the budget in the context.")
        ema = self.pass_ratio.update(sampled)
        for term in self.reward.terms or ():
            term.starting_tokens = self.budget.starting_tokens(sampled)
        # Fresh Ranks heed no signal: the EMA has moved, so the step must be finished.
        parts = Ranks().map(lambda share: [reward_parts(self.reward, group, ema, budget) for group in share], kept)
        rewards = [np.sum(list(terms.values()), 0) for terms in parts]
        advantages = self.advantage(rewards, kept, self.loss.divide_by_std) if kept else []
        require(
            [np.shape(values) for values in advantages] == [values.shape for values in rewards]
            and all(np.isfinite(values).all() for values in advantages),
            f"{type(self.advantage).__name__} must give an array for each group, with a finite number for each rollout",
        )
        metrics = outcome_metrics(sampled, kept, len(self.data.train_sets) > 1) | reward_metrics(parts, advantages)
        metrics |= {"train/skipped_prompts": skipped, "train/grader_failures": self.collector.take_grader_failures()}
        if type(self.reviser) is not Reviser:
            cut = [(new.lengths < old.lengths).sum() for new, old in zip(revised, sampled, strict=True)]
            metrics["train/rollouts_cut"] = int(sum(cut))
        return StepReport(budget, ema, sampled, kept, rewards, advantages, {}, metrics)

    def _sample_ahead(self, step: int, report: StepReport) -> None:
        """The next step's prompts, in as many rounds as this step drew, under the budget that it will have."""
        count = (len(report.sampled) + int(report.metrics["train/skipped_prompts"])) // self.data.prompts_per_step
        rounds = [self.data.prompts(step + 1, stream=number) for number in range(count)]
        self.lag.sample_ahead(
            self.policy, step, rounds, self.rollout.group_size, self.budget.training_limit, self.sampling
        )

    def serving(self) -> ExitStack:
        """Give the sampler the present weights, if it needs any, until the stack is closed."""
        self.lag.pause()
        sampler, stack = self.collector.sampler, ExitStack()
        with self.stages("sync"):
            stack.enter_context(sampler.serving(cast(Policy, self.policy if sampler.needs_weights else None)))
        return stack

    def calibrate(self) -> list[Group]:
        """Before the first step, a budget that follows the starting policy measures it. Gives the groups."""
        if not self.budget.needs_calibration:
            return []
        self.budget.calibrate(groups := self.sample_freely(self.budget.calibration_prompts))
        return groups

    def sample_freely(self, count: int) -> list[Group]:
        """Groups at the training temperature, under the evaluation limit rather than the budget."""
        prompts = self.data.prompts(0, "calibration", count)
        with self.serving():
            groups = self.collector.collect(prompts, CALIBRATION_GROUP_SIZE, self.budget.eval_limit, self.sampling)
        return [group for group in groups if group]

    def _learn(self, report: StepReport) -> tuple[dict[tuple[int, int], np.ndarray], dict[str, float]]:
        step, settings = self.global_step + 1, self.trainer.optimizers[0].param_groups[0]
        if self._warms_up and not self.trainer.lr_scheduler_configs:
            if self.optim.adapts:
                settings["lr"] = self.step_size.rate(self.optim.adapts, step, peak_rate(self.optim, self.policy))
            elif step <= self.optim.warmup_steps:
                settings["lr"] = peak_rate(self.optim, self.policy) * step / self.optim.warmup_steps
        updater, max_gap = Updater(self, self.optim.max_grad_norm), self.collector.sampler.max_gap
        parts = (self.policy, self.loss, self.optim, self.rollout.temperature, self.ranks, self.stages)
        # With no group kept there is no update, but entropy and the sampler's gap are still watched on one.
        groups = report.kept or report.sampled[:1]
        advantages = report.advantages or [np.zeros(len(group.rollouts)) for group in groups]
        weights_of = self.lag.weights_of if self.rollout.lag else None
        learner = Learner(updater, *parts, max_gap, step, weights_of, self.step_size.expected_kl(float(settings["lr"])))
        entropies, metrics = learner.learn(groups, advantages, report.budget)
        if "train/step_kl" in metrics:
            self.step_size.update(float(settings["lr"]), metrics["train/step_kl"])
        return entropies, metrics | {"train/lr": float(settings["lr"])}

    # An evaluation

    def on_validation_epoch_start(self) -> None:
        checkpoint = None if self.trainer.state.fn == TrainerFn.FITTING else self.trainer.ckpt_path or self.checkpoint
        settings = evaluation_settings(self, checkpoint, self.global_step)
        folder = self.run.evaluation(self.global_step)
        self.collector.progress = self.global_step, self.trainer.max_steps
        how = self.budget.eval_limit, self.source.stop_ids, self.budget.forcing, self.eval_sample
        self.evaluator = Evaluator(folder, settings, self.collector, *how)
        self.evaluator.data = self.data
        if self.trainer.should_stop:
            self.lag.stop()
        self._evaluating = self.serving()

    def validation_step(self, batch: list[EvalPrompt]) -> dict[str, Any]:
        return {"rows": self.evaluator.evaluate(batch)}

    def on_validation_epoch_end(self) -> None:
        self._evaluating.close()
        found = self.evaluator.finish() | {"grader_failures": self.collector.take_grader_failures()}
        metrics = {f"{'test' if self.trainer.testing else 'val'}/{name}": value for name, value in found.items()}
        if self.trainer.state.fn == TrainerFn.FITTING:
            log_metrics(self.trainer, metrics)
        else:  # `validate` returns only what went through Lightning's own logging
            self.metrics_file.log_metrics(metrics, self.global_step)
            exact = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
            # Every rank has the same values. These two options together make Lightning neither reduce them nor warn.
            self.log_dict(exact, reduce_fx="max", sync_dist=True, rank_zero_only=True)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end
    test_step = validation_step

    # Setting up

    def configure_callbacks(self) -> list[Callback]:
        """Whatever the trainer lacks. A budget, pass ratio or entropy logger that it has takes the place of ours."""
        given: list[Any] = self.trainer.callbacks  # type: ignore[attr-defined]
        kinds = {"budget": BudgetEnforcer, "pass_ratio": PassRatioEMA, "entropy": EntropyLogger}
        for name, kind in (kinds | {"plateau": Plateau, "step_size": StepSize}).items():
            setattr(self, name, next((each for each in given if isinstance(each, kind)), getattr(self, name)))
        supplied = [StepClock(), StepRecorder(), StallGuard(), Objective(), self.budget, self.pass_ratio, self.entropy]
        supplied += [self.plateau, self.step_size, Cleanup()]
        return [callback for callback in supplied if not any(isinstance(each, type(callback)) for each in given)]

    def prepare(self, data: ProblemDataModule, stage: str) -> None:
        """Read the data, and refuse all that can be refused before any weights are loaded."""
        self.data, data.task, sampler = data, self.task, self.collector.sampler
        require(
            sampler.needs_weights or stage != "fit",
            f"{type(sampler).__name__} cannot be sent weights, so it cannot train: leave it out, or use --config vllm",
        )
        self.check_forcing()
        data.setup(stage)
        self.collector.tasks, shortest = data.tasks, None
        if stage == "fit":
            sampler.check_training(self.sampling)
            by_length = (
                sorted(own, key=lambda p: len(p.context) + len(p.question)) for own in data.train_sets.values()
            )
            chats = (self.collector.chat(problems[: data.problems_per_prompt]) for problems in by_length)
            shortest = min(len(self.collector.encoder.encode(chat)) for chat in chats)
        self.budget.fit_window(self.source.context_window, shortest)
        sampler.workload = Workload(functools.cache(self._longest_rollout), stage == "fit", ranks=self.ranks)

    def _longest_rollout(self) -> int | None:
        budget, prompt = self.budget, longest_prompt(self.collector, self.data) if self.sizes_sampler else None
        tasks, size = self.data.tasks.values(), self.data.protocol.problems_per_prompt
        forced = max((budget.forcing.room(task, size) for task in tasks if budget.forcing), default=0)
        return prompt and prompt + max(budget.eval_tokens + forced, budget.fixed or 0)

    def check_reviser(self) -> None:
        self.reviser.check(self.rollout.group_size, self.budget.fixed or self.budget.eval_tokens)

    def check_forcing(self) -> None:
        cure = "set --sampler.route=completions, or leave --budget.force_answer out"
        require(self.collector.sampler.needs_tokenizer or not self.budget.force_answer, f"{NEEDS_TOKENS}: {cure}")

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        data: Any = trainer.datamodule or self._given_data
        stage = TrainerFn(stage).value
        require(isinstance(data, ProblemDataModule), f"there are no problems: give trainer.{stage} a ProblemDataModule")
        missing = ", ".join(type(each).__name__ for each in ReasoningModule.configure_callbacks(self))
        require(not missing, f"{missing} must be among the callbacks: return super().configure_callbacks() too")
        check_trainer(trainer, self.optim, self.collector.sampler, self.rollout.lag if stage == "fit" else 0)
        self.prepare(data, stage)
        if self._trained:
            data.keep_split(self.lineage.holdout)
        self.collector.progress = self.global_step, trainer.max_steps
        if stage == "fit" and self.reward.uses_ema:
            self.pass_ratio.warn_if_run_is_short(trainer.max_steps)
        if stage == "fit":
            self.check_reviser()
        if self._opens_folders:
            self.run = RunFolder(Path(self._output or Path(trainer.default_root_dir, "runs", stage)).expanduser())
            self.run = Ranks.on_first(lambda: self.run.open_new(stage, yaml.safe_dump(self.config, sort_keys=False)))
            self.metrics_file = MetricsFile(self.run)
        # Only rank 0 has opened the run folder, and every rank must know whose checkpoints it resumes.
        self.run.path, self.run.id = self.ranks.gather((self.run.path, self.run.id))[0]
        sampler = self._sampler_kept.enter_context(self.collector.sampler)
        sampler.workload = replace(sampler.workload, folder=self.run.logs)

    def configure_model(self) -> None:
        mesh = None if self.device_mesh is None else self.device_mesh["data_parallel"]
        fitting, device = self.trainer.state.fn == TrainerFn.FITTING, self.trainer.strategy.root_device
        if fitting or self._loaded_as[:3] != (compute_type(self.trainer), device, mesh is None):
            learns, reference = fitting or self._trained, fitting and self.loss.kl > 0
            self.load_policy(compute_type(self.trainer), device, learns, reference, mesh)

    def load_policy(
        self, dtype: torch.dtype, device: torch.device, learns: bool, reference: bool = False, mesh: Any = None
    ) -> None:
        """A policy that was loaded for another device or purpose is loaded again, and keeps what it has learned."""
        wanted = (dtype, device, mesh is None, learns, reference)
        if not self.collector.sampler.needs_weights or self._loaded_as == wanted:
            return
        kept = (
            {name: whole(p.detach()) for name, p in self.policy.trained_parameters().items()} if self._trained else {}
        )
        self.policy, self._loaded_as = None, ()  # type: ignore[assignment]  # two would not fit
        with self.stages("load"):
            options = {"dtype": dtype, "device": device, "mesh": mesh, "reference": reference, "learns": learns}
            self.policy, self._loaded_as = Policy(self.source, self.policy_settings, **options), wanted
        self.lineage.read_model()
        if kept:
            self.policy.load_trained_state(kept)

    def configure_optimizers(self) -> Any:
        """Override this for your own, over `self.policy.trained_parameters()`. A scheduler is stepped once a step."""
        self._warms_up = True
        return build_optimizer(self.optim, self.policy)

    def on_fit_start(self) -> None:
        optimizers, schedulers = self.trainer.optimizers, self.trainer.lr_scheduler_configs
        require(len(optimizers) == 1, "configure_optimizers must give one optimiser: put the groups of weights in it")
        plateau = any(isinstance(each.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) for each in schedulers)
        require(not plateau, "ReduceLROnPlateau is not supported: use a scheduler that depends on the step alone")
        if self.optim.adapts and (schedulers or not self._warms_up):
            log.warning("Your own optimiser or scheduler sets the learning rate, so --optim.target_kl does not.")
        saved, self._resumed, self._trained = self._resumed, {}, True
        self.checkpoint = None
        self.lineage.start_training()
        load_optimizer_state(optimizers[0], self.policy, saved.get("optimizer", {}))
        for group, rate in zip(optimizers[0].param_groups, saved.get("rates", ()) if schedulers else (), strict=False):
            group["lr"] = rate

    def release_sampler(self, error: BaseException) -> None:
        """After an error: end a server that was started for this run, or put back one that was not."""
        with self._sampler_kept:
            self.lag.abandon(error)
            self._evaluating.__exit__(type(error), error, error.__traceback__)

    def teardown(self, stage: str) -> None:
        with self._sampler_kept:
            self.lag.stop()
        self.lag = Lag(self.collector, self.serving)
        self.task.grader.close()
        save_metrics(self.trainer)
        if self._opens_folders and self.trainer.is_global_zero:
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
        checkpoint |= {VERSION_KEY: FORMAT_VERSION, **self.lineage.to_store()}
        if checkpoint.get("optimizer_states"):
            optimizer = self.trainer.optimizers[0]
            checkpoint["optimizer_states"] = []  # Lightning's are by position, and would overrule the flags
            checkpoint["optimizer"] = optimizer_state(optimizer, self.policy)
            checkpoint["rates"] = [float(group["lr"]) for group in optimizer.param_groups]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        attach_shards(checkpoint, self.trainer.ckpt_path)  # a user's own Trainer has read only the file
        resuming = self.trainer.state.fn == TrainerFn.FITTING
        self.lineage.load(checkpoint, self.trainer.ckpt_path, resuming)
        self.data.keep_split(self.lineage.holdout)
        if resuming:
            self._resumed = checkpoint
            self.lineage.resume(checkpoint)

    @property
    def config(self) -> dict[str, Any]:
        return yaml.safe_load(self.config_text) if self.config_text else config_of(self)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = "cpu", **arguments: Any) -> Self:  # type: ignore[override]
        """The module with its trained weights. Arguments, such as a task from a notebook, replace the stored ones."""
        checkpoint = read_checkpoint(Path(checkpoint_path).expanduser())
        module = cls(**arguments_from(checkpoint, given=arguments))
        module.checkpoint = str(checkpoint_path)
        module.load_policy(torch.float32, torch.device(map_location or "cpu"), learns=True)
        module.load_state_dict(checkpoint["state_dict"])
        module.lineage.load(checkpoint, checkpoint_path, resuming=False)
        return module
