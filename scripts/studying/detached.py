"""Lets the study try --rollout.lag with no server. It shows what lag does to learning, and gains no speed."""

import copy
from contextlib import AbstractContextManager

import torch

from lit_reason.model.policy import Policy
from lit_reason.sampling.builtin import BuiltinSampler


class DetachedSampler(BuiltinSampler):
    """The built-in sampler on a copy of the policy, which learning leaves as it is."""

    fills_tail = False  # so that every rollout is a whole step old, as from vLLM
    max_gap = 1e-3  # float32 on both sides

    def check_lag(self, device: torch.device) -> None:
        pass

    def serving(self, policy: Policy) -> AbstractContextManager[None]:  # type: ignore[override]
        return super().serving(copy.deepcopy(policy, {id(policy.source): policy.source}))
