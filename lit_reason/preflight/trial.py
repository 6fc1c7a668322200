"""A run's first rollouts, sampled and timed on one device. No weight changes."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from lit_reason.errors import UserError, require
from lit_reason.methods.rl import RL
from lit_reason.methods.step import Step
from lit_reason.records import Group
from lit_reason.rl.micro_batches import TrainingSample, pack, split
from lit_reason.step.revising import revise

USUALLY = 0.5  # the share of rollouts that should finish within the budget


@dataclass(frozen=True)
class Trial:
    budget: int
    groups: list[Group]  # under the budget
    skipped: int  # prompts that leave no room for it
    tied: float  # the share of the groups that give no gradient
    mixed: float  # the share that dynamic sampling would keep
    free: list[Group]  # under the evaluation limit; sampled only for calibration, or when the budget cuts most
    seconds: dict[str, float]  # by stage, for `groups`; `learn` is missing if it did not fit in memory

    @property
    def finished(self) -> float:
        return share_finished(self.groups)


def share_finished(groups: list[Group]) -> float:
    return float(np.mean([rollout.stopped for group in groups for rollout in group.rollouts]))


def run_trial(first: Step, count: int, world_size: int) -> Trial:
    """RL on the next `count` prompts, with the seeds that `fit` will use, as many at once as a rank gets."""
    llm = first.llm
    data = first.data
    settings = first.settings
    at_once = math.ceil(data.prompts_per_step / world_size)
    prompts = [p for n in range(math.ceil(count / data.prompts_per_step)) for p in data.prompts(llm.step + n)][:count]
    llm.serving().close()  # a server's start is no part of a step's time
    free = first.calibrate()
    llm.stages.take_times()
    one_round = replace(settings, rollout=replace(settings.rollout, max_rounds=1, lag=0))
    steps = (replace(first, prompts=prompts[n : n + at_once], settings=one_round) for n in range(0, count, at_once))
    found = [RL().experience(step) for step in steps]
    seconds = {name.removeprefix("time/"): value for name, value in llm.stages.take_times().items()}
    budget = settings.budget.current
    groups = [group for each in found for group in each.sampled]
    require(groups, f"none of {count} prompts leaves room for {budget} tokens in the context: lower --budget.tokens")
    if not free and share_finished(groups) < USUALLY:
        free = first.sample_freely(min(count, settings.budget.calibration_prompts))
    teaching = sum(any(sample.teaches for sample in own) for each in found for own in each.samples)
    seconds |= {"sync": seconds["sync"] / len(found), **_time_learning(first, groups)}
    revised = revise(first.collector, groups, settings.reviser, budget, first.sampling)
    mixed = float(np.mean([settings.filter(group) for group in revised]))
    return Trial(budget, groups, count - len(groups), 1 - teaching / len(groups), mixed, free, seconds)


def _time_learning(step: Step, groups: list[Group]) -> dict[str, float]:
    """One micro-batch's passes, scaled to all the groups."""
    policy = step.llm.policy
    stages = step.llm.stages
    samples = [TrainingSample(None, group.prompt_tokens, rollout) for group in groups for rollout in group.rollouts]
    parts = split(samples, step.settings.optim.micro_batch_tokens if policy.scorer.packs else 0)
    batches = [pack(part, torch.device("cpu")) for part in parts]
    scale = sum(len(batch.tokens) for batch in batches) / len(batches[0].tokens)
    batch = pack(parts[0], policy.device)
    try:
        with stages("score"):
            logprobs = policy(batch, step.sampling.temperature)[0]
        with stages("learn"):
            logprobs.sum().backward()
    except UserError:  # out of memory on this one device, which a sharded run may not be
        return {}
    finally:
        policy.zero_grad()
    times = stages.take_times()
    return {"forward": scale * times["time/score"], "learn": scale * (times["time/score"] + times["time/learn"])}
