"""All that a method may use in one step."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lit_reason.callbacks.budget import CALIBRATION_GROUP_SIZE, BudgetEnforcer
from lit_reason.callbacks.pass_ratio import PassRatioEMA
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.evaluation.replay import Replay
from lit_reason.llm import LLM
from lit_reason.records import Group, Prompt, Rollout
from lit_reason.rl.advantages import Advantage
from lit_reason.rl.filters import GroupFilter
from lit_reason.rl.losses import Loss
from lit_reason.rl.revisers import Reviser
from lit_reason.rl.rewards import Reward
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.settings import EvalProtocol, OptimSettings, RolloutSettings
from lit_reason.step.collector import Collector
from lit_reason.step.lag import Lag

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Training:
    """The groups of settings that shape a step."""

    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    budget: BudgetEnforcer = field(default_factory=BudgetEnforcer)
    pass_ratio: PassRatioEMA = field(default_factory=PassRatioEMA)
    reviser: Reviser = field(default_factory=Reviser)
    filter: GroupFilter = field(default_factory=GroupFilter)
    reward: Reward = field(default_factory=Reward)
    advantage: Advantage = field(default_factory=Advantage)
    loss: Loss = field(default_factory=Loss)
    replay_folder: Path | None = None  # where `compress` keeps rollouts, so that an interruption loses none


@dataclass(frozen=True)
class Step:
    """Every rank has the same one, and all call each of its methods together."""

    llm: LLM  # the policy; its `step` is the number of steps before this one
    prompts: Sequence[Prompt]
    data: ProblemDataModule
    settings: Training
    steps: int  # of the whole run
    lag: Lag | None = None

    @property
    def collector(self) -> Collector:
        data = self.data
        per_epoch = sum(map(len, data.train_sets.values())) / (data.prompts_per_step * data.problems_per_prompt)
        return replace(self.llm.collector(data.task, data.tasks, self.steps), steps_per_epoch=per_epoch)

    @property
    def sampling(self) -> Sampling:
        return self.llm.sampling(self.settings.rollout)

    def serving(self) -> AbstractContextManager[Any]:
        """`sample` is called inside this block, and the policy's own passes outside it."""
        return self.lag.serving(self.llm.step, self._upcoming) if self.lag else self.llm.serving()

    def sample(self, prompts: Sequence[Prompt], stored: bool = False, start: np.ndarray | None = None) -> list[Group]:
        """The policy's graded rollouts under the budget. A prompt that leaves no room for the budget is skipped.

        `stored` is for a long first step that needs no log-probs. It takes up what an interrupted run has sampled.
        `start` are tokens that are written for the policy at the start of each reply. Then there are no log-probs.
        """
        size, limit_for = self.settings.rollout.group_size, self.settings.budget.training_limit
        sample = self.lag.sample if self.lag else None
        if stored and self.settings.replay_folder and not self.llm.step:
            sample = functools.partial(self._replayed, self.settings.replay_folder)
        if start is not None:
            sample = functools.partial(_after, start, sample or self.collector.sampler.sample)
        drawn = self.collector.collect(prompts, size, limit_for, self.sampling, sample)
        groups = [group for group in drawn if group]
        if skipped := len(drawn) - len(groups):
            log.warning(f"Skipped {skipped} of {len(drawn)} prompts that leave no room for the budget in the context.")
        return groups

    def _replayed(
        self, folder: Path, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        protocol = EvalProtocol(temperature=sampling.temperature, top_p=sampling.top_p)
        found = dict(Replay.of(self.llm, protocol, folder).record(requests, sampling, progress))
        return [found[index] for index in range(len(requests))]

    def sample_freely(self, count: int) -> list[Group]:
        """Groups at the training temperature, under the evaluation limit rather than the budget."""
        prompts = self.data.prompts(0, "calibration", count)
        with self.llm.serving():
            groups = self.collector.collect(prompts, CALIBRATION_GROUP_SIZE, self.llm.limit_for, self.sampling)
        return [group for group in groups if group]

    def calibrate(self) -> list[Group]:
        """Before the first step, a budget that follows the starting policy measures it. Gives the groups."""
        budget = self.settings.budget
        if not budget.needs_calibration:
            return []
        if self.lag:
            self.lag.pause()
        groups = self.sample_freely(budget.calibration_prompts)
        budget.calibrate(groups)
        return groups

    def sample_ahead(self, drawn: int) -> None:
        """Under lag, start on the next step's prompts. This step drew `drawn`, and the next gets as many."""
        if self.lag and self.llm.step + 1 != self.steps:
            requests = self._upcoming(drawn // self.data.prompts_per_step)
            self.lag.sample_ahead(self.llm.policy, self.llm.step, requests, self.sampling)

    def _upcoming(self, rounds: int) -> list[Request]:
        """This rank's requests in the next step's first rounds of prompts."""
        step = self.llm.step + 1
        if step == self.steps:
            return []
        own = [prompt for n in range(rounds) for prompt in self.llm.ranks.share(self.data.prompts(step, stream=n))]
        requests = self.collector.requests(own, self.settings.rollout.group_size, self.settings.budget.training_limit)
        return [request for request in requests if request.limit]


def _after(
    start: np.ndarray,
    sample: Callable[..., list[list[Rollout]]],
    requests: Sequence[Request],
    sampling: Sampling,
    progress: Callable[[int], None],
) -> list[list[Rollout]]:
    begun = [
        replace(each, prompt_tokens=np.concatenate([each.prompt_tokens, start]), limit=max(each.limit - len(start), 1))
        for each in requests
    ]
    return [
        [Rollout.written(np.concatenate([start, rest.tokens]), rest.stopped) for rest in own]
        for own in sample(begun, sampling, progress)
    ]
