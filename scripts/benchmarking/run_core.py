"""A step's sampling and learning, by the parts that `fit` uses. It needs none of the command line's packages."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import yaml

from benchmarking.measures import Step, now
from benchmarking.workloads import LEARNING_RATE, Job
from lit_reason.model.policy import Policy
from lit_reason.model.source import read_source
from lit_reason.ranks import Ranks
from lit_reason.rl.losses import Loss
from lit_reason.rl.micro_batches import samples_of
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.seeds import derive_seed
from lit_reason.settings import OptimSettings, PolicySettings
from lit_reason.step.learner import Learner
from lit_reason.step.optimizer import Updater, build_optimizer
from lit_reason.step.stages import Stages


def _settings(flags: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {"policy": {}, "optim": {"lr": LEARNING_RATE}, "sampler": {}}
    for flag in flags:
        name, _, value = flag.removeprefix("--").partition("=")
        group, _, key = name.partition(".")
        assert group in groups, f"`core` takes only --policy, --optim and --sampler flags, not {flag}"
        groups[group][key] = yaml.safe_load(value)
    return groups


def _updater(optimizer: torch.optim.Optimizer, max_grad_norm: float) -> Updater:
    """With no Lightning trainer behind it."""
    module: Any = SimpleNamespace(
        trainer=SimpleNamespace(optimizers=[optimizer], strategy=None, callbacks=[]),
        manual_backward=torch.Tensor.backward,
        on_before_optimizer_step=lambda _: None,
        zero_grad=optimizer.zero_grad,
    )
    return Updater(module, max_grad_norm)


def run(job: Job) -> tuple[list[Step], int]:
    workload, source, given, stages = job.workload, read_source(job.model), _settings(job.workload.flags), Stages()
    settings = replace(PolicySettings(job.model, workload.lora_rank), **given["policy"])
    dtype, device = torch.bfloat16 if job.bf16 else torch.float32, torch.empty(0, device=job.device).device
    policy = Policy(source, settings, dtype=dtype, device=device, reference=workload.kl > 0)
    optim, sampler = OptimSettings(**given["optim"]), BuiltinSampler(**given["sampler"])
    updater = _updater(build_optimizer(optim, policy), optim.max_grad_norm)
    learner, steps = Learner(updater, policy, Loss(kl=workload.kl), optim, 1.0, Ranks(), stages), []
    with sampler.serving(policy):  # its check at start-up, which compiles the kernels, is not part of a step
        pass
    members = np.arange(workload.group_size)
    for number, texts in enumerate(job.prompts):
        step, started = Step(), now()
        step.prompts = source.tokenizer(texts)["input_ids"]
        requests = [
            Request(np.array(prompt), tuple(derive_seed(job.seed, number, n, int(m)) for m in members), workload.budget)
            for n, prompt in enumerate(step.prompts)
        ]
        with stages("sample"), sampler.serving(policy):
            sampled = sampler.sample(requests, Sampling(1.0, 1.0, source.stop_ids), lambda _: None)
        step.lengths = [[len(rollout.tokens) for rollout in rollouts] for rollouts in sampled]
        groups: Any = [
            SimpleNamespace(prompt_tokens=request.prompt_tokens, rollouts=rollouts, lengths=np.array(lengths))
            for request, rollouts, lengths in zip(requests, sampled, step.lengths, strict=True)
        ]
        _, metrics = learner.learn(samples_of(groups, [members % 2 * 2.0 - 1] * len(groups)), workload.budget)
        assert metrics["train/updates"] == 1, "the step made no update, so its time means nothing"
        step.finish(started)
        step.stages = {name.removeprefix("time/"): seconds for name, seconds in stages.take_times().items()}
        steps.append(step)
    return steps, sum(parameter.numel() for parameter in policy.trained_parameters().values())
