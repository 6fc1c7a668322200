"""`--rollout.lag=1` on the built-in engine: the next step's rollouts fill the room that this step's leave.

A step ends when its own rollouts have. Those of the next keep their tokens and log-probs over the update, and go on
under the new weights. So each step learns from all of its own prompts, and no rollout is dropped or put off for being
long. The loss corrects each token for the weights that drew it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from lit_reason.model.policy import Policy
from lit_reason.records import Rollout
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.step.collector import Collector
from lit_reason.step.lag import Lag, Upcoming

_Key = tuple[tuple[int, ...], bytes]


def lag_for(collector: Collector, serve: Callable[[], ExitStack]) -> Lag:
    """The built-in engine shares its device with learning, so the two cannot run at once."""
    return (HeadStart if collector.sampler.fills_tail else Lag)(collector, serve)


class HeadStart(Lag):
    def __init__(self, collector: Collector, serve: Callable[[], ExitStack]) -> None:
        super().__init__(collector, serve)
        self._next: dict[_Key, list[Rollout]] = {}  # the next step's, as far as they have got

    @contextmanager
    def serving(self, step: int, upcoming: Upcoming) -> Iterator[None]:
        self._begun = self._next
        self._next = {}
        self._upcoming = upcoming
        self._rounds = 0
        with super().serving(step, upcoming):
            yield

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        self._rounds += 1  # the next step is likely to draw as many
        own = _going_on(requests, self._begun, ahead=False)
        ahead = _going_on(self._upcoming(self._rounds), self._next, ahead=True)
        groups = self.collector.sampler.sample(own + ahead, sampling, progress)
        self._next.update(zip(map(_key, ahead), groups[len(own) :], strict=True))
        return list(map(self._with_versions, own, groups))

    def sample_ahead(self, policy: Policy, step: int, requests: Sequence[Request], sampling: Sampling) -> None:
        """They have begun already."""
        self._keep_weights(policy, step)

    def _with_versions(self, request: Request, group: list[Rollout]) -> list[Rollout]:
        old_tokens = [len(begun.tokens) for begun in request.begun] or [0] * len(group)
        old_shares = [min(1, old / len(rollout.tokens)) for old, rollout in zip(old_tokens, group, strict=True)]
        return [replace(each, version=self._version - share) for each, share in zip(group, old_shares, strict=True)]


def _going_on(requests: Sequence[Request], begun: dict[_Key, list[Rollout]], ahead: bool) -> list[Request]:
    return [replace(request, ahead=ahead, begun=tuple(begun.get(_key(request), ()))) for request in requests]


def _key(request: Request) -> _Key:
    """Without the limit: if the budget has moved, a rollout is cut at the new one, or goes on to it."""
    return request.seeds, request.prompt_tokens.tobytes()
