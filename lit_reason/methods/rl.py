"""Reinforcement learning: sample, grade, revise, filter, reward, and take advantages."""

from dataclasses import dataclass

import numpy as np

from lit_reason.errors import require
from lit_reason.methods.method import Experience, Method
from lit_reason.methods.step import Step
from lit_reason.ranks import Ranks
from lit_reason.records import Group
from lit_reason.rl.micro_batches import samples_of
from lit_reason.rl.revisers import Reviser
from lit_reason.rl.rewards import reward_parts
from lit_reason.step.outcomes import reward_metrics
from lit_reason.step.revising import revise


@dataclass
class RL(Method):
    """GRPO and its variants, as --reviser, --filter, --reward, --advantage and --loss set them."""

    def experience(self, step: Step) -> Experience:
        settings, budget = step.settings, step.settings.budget.current
        drawn, sampled, revised, kept = _sample(step)
        ema = settings.pass_ratio.update(sampled)
        for term in settings.reward.terms or ():
            term.starting_tokens = settings.budget.starting_tokens(sampled)
        # Ignore stop signals: the EMA is already updated.
        parts = Ranks().map(lambda share: [reward_parts(settings.reward, each, ema, budget) for each in share], kept)
        rewards = [np.sum(list(terms.values()), 0) for terms in parts]
        advantages = settings.advantage(rewards, kept, settings.loss.divide_by_std) if kept else []
        require(
            [np.shape(values) for values in advantages] == [values.shape for values in rewards]
            and all(np.isfinite(values).all() for values in advantages),
            f"{type(settings.advantage).__name__} must give an array for each group, "
            "with a finite number for each rollout",
        )
        metrics = reward_metrics(parts)
        if type(settings.reviser) is not Reviser:
            cut = [(new.lengths < old.lengths).sum() for new, old in zip(revised, sampled, strict=True)]
            metrics["train/rollouts_cut"] = int(sum(cut))
        return Experience(drawn, sampled, kept, samples_of(kept, advantages), rewards, metrics)


def _sample(step: Step) -> tuple[int, list[Group], list[Group], list[Group]]:
    """The number of prompts drawn, and their groups as sampled, as revised and as kept by dynamic sampling."""
    settings, dynamic = step.settings, step.settings.rollout.dynamic_sampling
    drawn = 0
    sampled: list[Group] = []
    revised: list[Group] = []
    with step.serving():
        for number in range(settings.rollout.max_rounds if dynamic else 1):
            prompts = step.data.prompts(step.llm.step, stream=number) if number else step.prompts
            groups = step.sample(prompts)
            drawn += len(prompts)
            sampled += groups
            revised += revise(step.collector, groups, settings.reviser, settings.budget.current, step.sampling)
            kept = [group for group in revised if not dynamic or settings.filter(group)][: len(step.prompts)]
            if len(kept) == len(step.prompts):
                break
    return drawn, sampled, revised, kept
