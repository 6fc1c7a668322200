"""The interface between the trainer and whatever makes rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from lit_reason.model.policy import Policy
from lit_reason.records import Rollout


@dataclass(frozen=True)
class Request:
    """One prompt, to be answered once for each seed in at most `limit` tokens."""

    prompt_tokens: np.ndarray
    seeds: tuple[int, ...]
    limit: int


@dataclass(frozen=True)
class Sampling:
    """Every setting that shapes a sample. Nothing is taken from the model's own generation config."""

    temperature: float  # 0 is greedy
    top_p: float
    stop_ids: frozenset[int]


class Sampler(ABC):
    """Makes rollouts. Subclass it to sample from another engine."""

    @abstractmethod
    def serving(self, policy: Policy) -> AbstractContextManager[None]:
        """Serve the policy's present weights inside the block, and then free them. All ranks enter together."""

    @abstractmethod
    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        """Each request's rollouts, in order. Call `progress` often, with the rollouts finished: it raises to cancel."""
