"""A run's first rollouts, sampled and timed on one device. No weight changes."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lit_reason.errors import UserError, require
from lit_reason.model.policy import Policy
from lit_reason.module import ReasoningModule
from lit_reason.records import Group, Prompt
from lit_reason.rl.advantages import advantages
from lit_reason.rl.micro_batches import Lesson, pack, split

USUALLY = 0.5  # the share of rollouts that should finish within the budget


@dataclass(frozen=True)
class Trial:
    budget: int
    groups: list[Group]  # under the budget
    skipped: int  # prompts that leave no room for it
    tied: np.ndarray  # for each group, whether all its rewards are equal
    free: list[Group]  # under the evaluation limit; sampled only for calibration, or when the budget cuts most
    seconds: dict[str, float]  # by stage, for `groups`; `learn` is missing if it did not fit in memory

    @property
    def finished(self) -> float:
        return share_finished(self.groups)


def share_finished(groups: list[Group]) -> float:
    return float(np.mean([rollout.stopped for group in groups for rollout in group.rollouts]))


def run_trial(module: ReasoningModule, policy: Policy, step: int, count: int, world_size: int) -> Trial:
    """The first `count` prompts from `step` on, with the seeds that `fit` will use, as many at once as a rank gets."""
    source, per_step = module.data.training_prompts(), module.data.prompts_per_step
    prompts = [p for n in range(math.ceil(count / per_step)) for p in source.draw(step + n, per_step)][:count]
    free: list[Group] = []

    def calibrate(size: int) -> list[Group]:
        free.extend(module.sample_freely(source.draw(0, size, stream="calibration")))
        return free

    with module.collector.serving(policy):
        seconds = {"sync": module.stages.take_times()["time/sync"]}
        budget = module.budget.for_step(calibrate)
        module.stages.take_times()
        groups = _sample(module, prompts, math.ceil(per_step / world_size))
        seconds |= {name.removeprefix("time/"): value for name, value in module.stages.take_times().items()}
        require(
            groups, f"none of {count} prompts leaves room for {budget} tokens in the context: lower --budget.tokens"
        )
        if not free and share_finished(groups) < USUALLY:
            calibrate(min(count, module.budget.calibration_prompts))
    ema = module.pass_ratio.update(groups)
    tied = [not advantages(np.asarray(module.reward(group, ema, budget)), False).any() for group in groups]
    seconds |= _time_learning(module, policy, groups)
    return Trial(budget, groups, len(prompts) - len(groups), np.array(tied), free, seconds)


def _sample(module: ReasoningModule, prompts: list[Prompt], at_once: int) -> list[Group]:
    size, limit = module.rollout.group_size, module.budget.training_limit
    rounds = (prompts[start : start + at_once] for start in range(0, len(prompts), at_once))
    return [group for part in rounds for group in module.collector.collect(part, size, limit, module.sampling) if group]


def _time_learning(module: ReasoningModule, policy: Policy, groups: list[Group]) -> dict[str, float]:
    """One micro-batch's passes, scaled to all the groups."""
    lessons = [Lesson(None, group.prompt_tokens, rollout, 0.0, 0.0) for group in groups for rollout in group.rollouts]
    parts = split(lessons, module.optim.micro_batch_tokens if policy.scorer.packs else 0)
    batches = [pack(part, torch.device("cpu")) for part in parts]
    scale = sum(len(batch.tokens) for batch in batches) / len(batches[0].tokens)
    batch = pack(parts[0], policy.device)
    try:
        with module.stages("score"):
            logprobs = policy(batch, module.rollout.temperature)[0]
        with module.stages("learn"):
            logprobs.sum().backward()
    except UserError:  # out of memory on this one device, which a sharded run may not be
        return {}
    finally:
        policy.zero_grad()
    times = module.stages.take_times()
    return {"forward": scale * times["time/score"], "learn": scale * (times["time/score"] + times["time/learn"])}
