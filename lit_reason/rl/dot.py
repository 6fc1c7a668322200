"""DOT (arXiv 2601.03969): only correctness is rewarded, and a solved problem's outliers are cut and graded again.

T    = floor(mean + 3 * std) of an all-correct group's lengths; a rollout of T + 32 tokens or more is cut to T
cov  = (A - mean A) * (logp - mean logp), over an update's tokens
loss = -r * A + |logp - logp_old| for the 0.2% of tokens with the highest cov, and -r * A for the others
"""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_reason.errors import require
from lit_reason.records import Group, Rollout, accuracy
from lit_reason.rl.losses import Loss, LossInputs
from lit_reason.rl.revisers import Cut, Reviser

log = logging.getLogger(__name__)


@dataclass
class CutOutliers(Reviser):
    """Cuts the far tail of an all-correct group.

    Args:
        stds: The cut lies this many standard deviations above the group's mean length.
        margin: Only a rollout that runs at least this many tokens past it is cut. Lower it for short replies.
    """

    stds: float = 3.0
    margin: int = 32

    def __post_init__(self) -> None:
        require(0 <= self.stds < math.inf, "--reviser.stds must be a finite number, 0 or more")
        require(self.margin >= 1, "--reviser.margin must be 1 or more")

    def __call__(self, group: Group, budget: int, cut: Cut) -> Group:
        if accuracy([group]) != 1:
            return group
        limit = math.floor(group.lengths.mean() + self.stds * group.lengths.std(ddof=1))
        return cut(np.where(group.lengths >= limit + self.margin, limit, group.lengths))

    def check(self, group_size: int, budget: int) -> None:
        # An outlier raises the std too. It lies farthest out if it fills the budget and the others have one token.
        farthest = (group_size - 1) / math.sqrt(group_size)
        past = math.ceil((farthest - self.stds) * (budget - 1) / math.sqrt(group_size))
        if farthest <= self.stds:
            log.warning(
                f"DOT will never cut a rollout: in a group of {group_size} none can lie more than {farthest:.2f} "
                "standard deviations above the mean. Raise --rollout.group_size, or lower --reviser.stds."
            )
        elif past < self.margin:
            log.warning(
                f"DOT will never cut a rollout: in a group of {group_size} under a budget of {budget}, the cut can "
                f"take at most {past} tokens. Lower --reviser.margin, or raise --rollout.group_size."
            )


@dataclass
class KLCov(Loss):
    """KL-Cov: the few tokens whose update would lower entropy most are held near their old odds.

    It is meant to take the place of the clip, so the recipe makes `clip_low` and `clip_high` infinite.

    Args:
        cov_share: The share of an update's tokens that are held, and at least one.
        cov_weight: The weight of |logp - logp_old| on those tokens.
    """

    cov_share: float = 0.002
    cov_weight: float = 1.0
    _means = (0.0, 0.0)  # of one update's advantages and log-probs
    _lowest = math.inf  # the lowest covariance that is held

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.cov_share <= 1, "--loss.cov_share must be above 0 and at most 1")
        require(0 <= self.cov_weight < math.inf, "--loss.cov_weight must be a finite number, 0 or more")

    def for_update(self, rollouts: Sequence[Rollout], advantages: np.ndarray) -> Loss:
        """The sampler's log-probs choose the tokens: every rank has them all, so no split changes the choice."""
        logprobs = np.concatenate([rollout.logprobs for rollout in rollouts])
        by_token = advantages.repeat([len(rollout.logprobs) for rollout in rollouts])
        loss = copy.copy(self)
        loss._means = float(by_token.mean()), float(logprobs.mean())
        covariances = loss._covariances(torch.from_numpy(by_token), torch.from_numpy(logprobs))
        loss._lowest = covariances.topk(max(1, int(self.cov_share * len(logprobs)))).values[-1].item()
        return loss

    def per_token(self, inputs: LossInputs) -> dict[str, Tensor]:
        values = super().per_token(inputs)
        held = self._covariances(inputs.advantage, inputs.sampler) >= self._lowest
        penalty = self.cov_weight * held * (inputs.new - inputs.old).abs()
        return values | {"loss": values["loss"] + penalty, "held_fraction": held}

    def _covariances(self, advantage: Tensor, logprobs: Tensor) -> Tensor:
        return (advantage.float() - self._means[0]) * (logprobs.float() - self._means[1])
