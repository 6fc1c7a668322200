"""The interface between the trainer and whatever makes rollouts."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch

from lit_reason.errors import require
from lit_reason.model.policy import Policy
from lit_reason.ranks import Ranks
from lit_reason.records import Chat, Rollout

__all__ = ["Chat", "Request", "Sampler", "Sampling", "TextRollout"]

_STREAMED_TOGETHER = 256


@dataclass(frozen=True)
class Request:
    """One prompt, to be answered once for each seed in at most `limit` tokens."""

    prompt_tokens: np.ndarray  # empty where there is a `chat`
    seeds: tuple[int, ...]
    limit: int
    chat: Chat | None = None  # for a sampler that needs no tokenizer
    control: "Request | None" = None  # in a stream: a harmless question, to tell a bad prompt from a bad server
    episode: int | None = None  # the same for all turns of an episode, each of which goes on from the last
    # These two are only for a sampler that `fills_tail`.
    ahead: bool = False  # it gets the room that the others leave, and comes back unfinished once they have ended
    begun: tuple[Rollout, ...] = ()  # what each seed has given so far


@dataclass(frozen=True)
class Sampling:
    """Every setting that shapes a sample. Nothing is taken from the model's own generation config."""

    temperature: float  # 0 is greedy
    top_p: float
    stop_ids: frozenset[int]
    ends_loops: bool = True  # by the rule in `loops.py`


@dataclass(frozen=True, kw_only=True)
class TextRollout(Rollout):
    """A reply that came as text, with a server's counts. It has no tokens, so nothing can be learned from it."""

    tokens: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    logprobs: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    text: str
    length: int
    prompt_length: int
    hidden: int = 0  # the part of `length` that went on reasoning which the server does not show


@dataclass(frozen=True)
class Workload:
    """What a command will ask for, from which a sampler that starts its own engine works out how."""

    longest: Callable[[], int | None] = lambda: None  # the most tokens in a prompt and its reply, if that is known
    learns: bool = False
    folder: Path | None = None  # for logs
    ranks: Ranks = field(default_factory=Ranks)  # they know of a signal


class Sampler(ABC):
    """Makes rollouts. Subclass it to sample from another engine.

    It is a context manager, whose blocks may nest. What it needs from one `serving` to the next, such as a server, it
    may keep until the outermost block ends. After an error, other ranks may not end theirs.
    """

    needs_weights = True  # if not, none are loaded, `serving` gets None, and it cannot train
    needs_tokenizer = True  # if not, no file of the model is read: it gets each `Request.chat` and gives `TextRollout`s
    fills_tail = False  # if so, --rollout.lag gives `sample` requests that are `ahead`, and starts no thread
    max_gap = math.inf  # the mean distance from the trainer's log-probs at which a step is refused
    workload = Workload()  # set before `serving`
    doubts: Sequence[str] = ()  # why its replies may not be the named model's: sentences that go on a model card

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    def connect(self, name: str) -> None:  # noqa: B027
        """Learn --policy.name, and refuse what cannot work. It is called once, before any weights are loaded."""

    def identity(self) -> str:
        """After `connect`: which model is served, if its weights are not ours. A restart must not change it."""
        return ""

    def check_training(self, sampling: Sampling) -> None:  # noqa: B027
        """Refuse, before any weights are loaded, settings whose rollouts could not be learned from."""

    def check_lag(self, device: torch.device) -> None:
        """Refuse --rollout.lag, unless it `fills_tail`, or `sample` can run in a thread while the policy learns."""
        require(
            self.fills_tail,
            f"{type(self).__name__} cannot sample while the policy learns: "
            "use the built-in sampler or --config vllm with --sampler.launch, or set --rollout.lag=0",
        )

    @abstractmethod
    def serving(self, policy: Policy) -> AbstractContextManager[None]:
        """Serve the policy's present weights inside the block, and then free them. All ranks enter together."""

    @abstractmethod
    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        """Each request's rollouts, in order. Call `progress` often, with the rollouts finished: it raises to cancel."""

    def stream(
        self, requests: Iterable[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """Each request's index and rollouts, in any order, drawing requests as there is room for them.

        `requests` may run dry and have more later, so ask it again after each result.
        One prompt does not stop the others: if a server answers its `control` but not it, it gets no rollouts.
        """
        waiting, index, finished = iter(requests), 0, 0
        while chunk := list(itertools.islice(waiting, _STREAMED_TOGETHER)):
            groups = self.sample(chunk, sampling, lambda more: progress(finished + more))  # noqa: B023
            yield from enumerate(groups, index)
            index, finished = index + len(chunk), finished + sum(map(len, groups))
