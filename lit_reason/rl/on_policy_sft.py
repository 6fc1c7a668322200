"""On-policy SFT (arXiv 2602.13407): the model imitates those of its own rollouts that are right and short enough.

loss = the mean of -logp over the tokens of the rollouts that are correct and stopped within the budget
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lit_reason.records import Group, Rollout
from lit_reason.rl.advantages import Advantage
from lit_reason.rl.losses import Loss, LossInputs, importance_weight


class CorrectAndFinished(Advantage):
    """1 for a rollout that got every problem right and stopped, else 0. Rewards play no part."""

    def __call__(self, rewards: Sequence[np.ndarray], groups: Sequence[Group], divide_by_std: bool) -> list[np.ndarray]:
        return [np.where([each.stopped for each in group.rollouts], group.correct.all(1), 0.0) for group in groups]


@dataclass
class CrossEntropy(Loss):
    """-logp times the advantage, averaged over the rollouts that have one. There is no ratio, and so no clip."""

    _chosen = np.zeros(0, bool)  # [R] of one update

    def for_update(self, rollouts: Sequence[Rollout], advantages: np.ndarray) -> Loss:
        loss = copy.copy(self)
        loss._chosen = advantages != 0
        return loss

    def needs_old(self, on_policy: bool) -> bool:
        return on_policy

    def token_weights(self, lengths: np.ndarray, budget: int) -> np.ndarray:
        weights = np.zeros(len(lengths))
        weights[self._chosen] = super().token_weights(lengths[self._chosen], budget)
        return weights

    def per_token(self, inputs: LossInputs) -> dict[str, Tensor]:
        kl = super().per_token(inputs)["kl"]
        weight = importance_weight(inputs.old, inputs.sampler)
        return {"loss": -weight * inputs.advantage * inputs.new + self.kl * kl, "kl": kl}
