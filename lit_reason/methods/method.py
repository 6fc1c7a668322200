"""A method makes a step's training samples. The learner does the rest, and is the same for all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.methods.step import Step
from lit_reason.records import Group, StepReport
from lit_reason.rl.losses import Loss
from lit_reason.rl.micro_batches import TrainingSample, samples_of
from lit_reason.rl.on_policy_sft import CrossEntropy
from lit_reason.settings import OptimSettings
from lit_reason.step.optimizer import USUAL_RATES
from lit_reason.step.outcomes import outcome_metrics


@dataclass(frozen=True)
class Experience:
    """What one step learns from."""

    drawn: int  # prompts, the skipped ones too
    sampled: list[Group]  # every group, as it was first graded
    kept: list[Group]  # those that are learned from
    samples: list[list[TrainingSample]]  # of each kept group
    rewards: list[np.ndarray]  # [G] for each kept group: the run folder shows the best and the worst rollout
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def to_learn(self) -> list[list[TrainingSample]]:
        """With no group kept there is no update, but entropy and the sampler's gap are still watched on one."""
        return self.samples or samples_of(self.sampled[:1], [np.zeros(len(each.rollouts)) for each in self.sampled[:1]])

    def report(self, step: Step, budget: int) -> StepReport:
        """Without what only learning can tell."""
        advantages = [np.array([sample.mean_advantage for sample in own]) for own in self.samples]
        metrics = outcome_metrics(self.sampled, self.kept, len(step.data.train_sets) > 1) | self.metrics
        metrics["train/idle"] = not any(sample.teaches for own in self.samples for sample in own)
        metrics["train/skipped_prompts"] = self.drawn - len(self.sampled)
        metrics["train/grader_failures"] = step.collector.take_grader_failures()
        ema = step.settings.pass_ratio.current
        return StepReport(budget, ema, self.sampled, self.kept, self.rewards, advantages, {}, metrics)


@dataclass
class Method:
    """Subclass it and override `experience`.

    Args:
        steps: The steps that it takes before the next method begins, or the run ends. The last method needs none.
        lr: Its own learning rate, in place of --optim.lr and --optim.target_kl.
    """

    steps: int | None = None
    lr: float | None = None
    on_policy = True  # its groups are the policy's own rollouts, so the budget may follow them
    needs_reference = False  # it asks the starting model for log-probs
    usual_rates = USUAL_RATES  # where --optim.lr is null

    def __post_init__(self) -> None:
        require(self.steps is None or self.steps >= 1, "--methods.steps must be 1 or more")
        require(0 <= (self.lr or 0) < math.inf, "--methods.lr must be a finite number, 0 or more")

    def prepare(self, llm: LLM, data: ProblemDataModule) -> None:
        """Read and refuse what can be before any weights are loaded."""

    def prompts(self, configured: int) -> int:
        """The prompts of one of its steps, given --data.prompts_per_step."""
        return configured

    def experience(self, step: Step) -> Experience:
        raise NotImplementedError

    def loss(self, configured: Loss) -> Loss:
        """The loss of its samples, given that of --loss."""
        return configured

    def optim(self, configured: OptimSettings) -> OptimSettings:
        return configured if self.lr is None else replace(configured, lr=self.lr)


@dataclass
class Supervised(Method):
    """It learns the replies that it gives an advantage of 1."""

    def loss(self, configured: Loss) -> Loss:
        return CrossEntropy(kl=configured.kl, average="token")


def method_at(methods: Sequence[Method], step: int) -> tuple[Method, int]:
    """The method that takes the step after `step` steps, and how many of those were its own.

    It depends on nothing else, so a run resumes in any method.
    """
    for method in methods[:-1]:
        if step < (method.steps or 0):
            return method, step
        step -= method.steps or 0
    return methods[-1], step
