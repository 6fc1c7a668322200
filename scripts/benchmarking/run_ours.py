"""A run of `lit-reason fit`, with no validation and no checkpoints."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarking.measures import Step, now
from benchmarking.workloads import LEARNING_RATE, Job
from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.model.policy import Policy
from lit_reason.records import Group, Rollout
from lit_reason.rl.rewards import Reward
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.workflows import fit


class UntiedReward(Reward):
    """0, 1, 0, 1, ...: every rollout has an advantage, so none can be skipped."""

    def __call__(self, group: Group, ema: float, budget: int) -> np.ndarray:
        return np.arange(len(group.rollouts)) % 2


class GivenRollouts(Sampler):
    """Random tokens at no cost: a group's first rollout fills the budget, and the others have one token."""

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[None]:
        self.vocabulary = policy.model.config.vocab_size
        yield

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        return [
            [self._rollout(seed, 1 if member else request.limit) for member, seed in enumerate(request.seeds)]
            for request in requests
        ]

    def _rollout(self, seed: int, length: int) -> Rollout:
        tokens = np.random.default_rng(seed).integers(self.vocabulary, size=length, dtype=np.int32)
        return Rollout(tokens, np.full(length, -math.log(self.vocabulary), np.float32), stopped=False)


class _Stopwatch(Callback):
    """A step lasts until the next begins, so the other callbacks and the logging are counted."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._started = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self.on_train_end()
        self.steps.append(Step())
        self._started = now()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        report, step = outputs["report"], self.steps[-1]
        assert report.metrics["train/updates"] == 1, "the step made no update, so its time means nothing"
        step.prompts = [group.prompt_tokens.tolist() for group in report.kept]
        step.lengths = [group.lengths.tolist() for group in report.kept]
        times = {name.removeprefix("time/"): value for name, value in report.metrics.items() if "time/" in name}
        step.stages = {name: seconds for name, seconds in times.items() if name != "step"}

    def on_train_end(self, *_: Any) -> None:
        if self.steps:
            self.steps[-1].finish(self._started)


def run(job: Job) -> tuple[list[Step], int]:
    workload = job.workload
    settings = {
        "output": f"{job.folder}/run",
        "seed_everything": job.seed,
        "policy.name": job.model,
        "policy.lora_rank": workload.lora_rank,
        "data.train": workload.problems,
        "data.val": "null",
        "data.problems_per_prompt": workload.problems_per_prompt,
        "data.prompts_per_step": workload.prompts,
        "rollout.group_size": workload.group_size,
        "budget.tokens": workload.budget,
        "reward": f"{__name__}.{UntiedReward.__name__}",
        "loss.kl": workload.kl,
        "optim.lr": LEARNING_RATE,
        "trainer.max_steps": len(job.prompts),
        "trainer.accelerator": job.device,
        "trainer.devices": 1,
        "trainer.precision": "bf16-mixed" if job.bf16 else "32-true",
        "trainer.enable_checkpointing": "false",
        "trainer.enable_progress_bar": "false",
    }
    if not workload.sampled:
        settings["sampler"] = f"{__name__}.{GivenRollouts.__name__}"
    if job.trainer == "compiled":
        settings["sampler.compile"] = "true"
    cli = ReasoningCLI(["fit", *(f"--{name}={value}" for name, value in settings.items()), *workload.flags], "fit")
    stopwatch = _Stopwatch()
    module, trainer = fit.build(cli.settings, "fit", [stopwatch])
    with fit.opened(module, trainer, "fit"):
        fit.run_loop(module, trainer, "fit")
    return stopwatch.steps, sum(parameter.numel() for parameter in module.policy.trained_parameters().values())
