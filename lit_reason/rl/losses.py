"""The clipped policy loss of GRPO, and the switches that make it DAPO, Dr. GRPO or GSPO."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_reason.errors import require
from lit_reason.records import Rollout

MAX_IMPORTANCE_WEIGHT = 2.0
_MAX_LOG_RATIO = 30.0  # far past any clip, and it keeps exp() finite, so a weight of 0 gives 0


class LossInputs(NamedTuple):
    """The C tokens of R rollouts, laid end to end."""

    new: Tensor  # [C] log-probs under the weights that are being learned
    old: Tensor  # [C] under the step's starting weights
    reference: Tensor  # [C] under the starting model; the same as `new` while `kl` is 0
    sampler: Tensor  # [C] as the sampler gave them
    advantage: Tensor  # [C]
    lengths: tuple[int, ...]  # [R]


def importance_weight(old: Tensor, sampler: Tensor) -> Tensor:
    """By token: a product over the rollout would depend on its length, and be a hidden length reward."""
    return (old - sampler).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)


@dataclass
class Loss:
    """The loss of each sampled token. Subclass it and override `per_token` for your own.

    Args:
        kl: The weight of the KL term to the starting model; at 0 no reference is kept.
        clip_low: The ratio is clipped at 1 minus this.
        clip_high: The ratio is clipped at 1 plus this.
        average: Over each rollout and then over rollouts (GRPO), over tokens (DAPO), or by the budget (Dr. GRPO).
        ratio: One ratio for each token, or one for each rollout (GSPO).
        divide_by_std: Divide advantages by their group's standard deviation.
    """

    kl: float = 0.0
    clip_low: float = 0.2
    clip_high: float = 0.2
    average: Literal["rollout", "token", "budget"] = "rollout"
    ratio: Literal["token", "rollout"] = "token"
    divide_by_std: bool = True

    def __post_init__(self) -> None:
        for name in ("kl", "clip_low", "clip_high"):
            require(getattr(self, name) >= 0, f"--loss.{name} must be 0 or more")
        require(np.isfinite(self.kl), "--loss.kl must be a finite number")
        require(not callable(self), f"{type(self).__name__}.__call__ would never be called: override per_token")

    def for_update(self, rollouts: Sequence[Rollout], advantages: np.ndarray) -> "Loss":
        """The loss of one update, given its R rollouts on all ranks and their [R] advantages.

        A loss that needs more than a micro-batch shows gives a copy of itself that holds it.
        """
        return self

    def needs_old(self, on_policy: bool) -> bool:
        """Whether it reads `old`, which costs a forward pass in every update but a step's first."""
        return True

    def token_weights(self, lengths: np.ndarray, budget: int) -> np.ndarray:
        """[R] the weight of one token of each rollout, given the lengths of a whole update on all ranks.

        An update's loss is the weighted sum of its tokens' losses, so it can be split in any way.
        """
        divisor = {"rollout": len(lengths) * lengths, "token": lengths.sum(), "budget": len(lengths) * budget}
        return np.ones(len(lengths)) / np.maximum(divisor[self.average], 1)

    def per_token(self, inputs: LossInputs) -> dict[str, Tensor]:
        """[C] values by name. `loss` is what is learned from, and the mean of each other is logged as `train/NAME`."""
        new, old, reference, sampler, advantage, lengths = inputs
        log_ratio = new - old
        if self.ratio == "rollout":
            log_ratio = torch.cat([part.mean().expand_as(part) for part in log_ratio.split(lengths)])
        ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
        unclipped, clipped = ratio * advantage, ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantage
        gap = (reference - new).clamp(max=_MAX_LOG_RATIO)
        kl = gap.expm1() - gap
        loss = -importance_weight(old, sampler) * torch.minimum(unclipped, clipped) + self.kl * kl
        return {"loss": loss, "kl": kl, "clip_fraction": clipped < unclipped}
