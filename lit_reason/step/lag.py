"""`--rollout.lag=1` on a server: the next step's rollouts are sampled while this step learns.

Weights change only between two samplings, so every rollout runs to its end under one version, however long it is. Only
`Sampler.sample` runs in the other thread. Grading, and all that ranks do together, stay in the main one.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from torch import Tensor

from lit_reason.errors import CleanStop
from lit_reason.model.policy import Policy
from lit_reason.records import Rollout
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.step.collector import Collector

_Key = tuple[tuple[int, ...], int, bytes]
Upcoming = Callable[[int], list[Request]]  # this rank's part of the next step, if that draws so many rounds of prompts


class Lag:
    """All ranks call each method together, but for `abandon`."""

    def __init__(self, collector: Collector, serve: Callable[[], ExitStack]) -> None:
        """`serve` gives the sampler the present weights, until its stack is closed."""
        self.collector, self._serve = collector, serve
        self._serving: ExitStack | None = None  # open from one step into the next
        self._version = 0  # of the weights that are being served: the steps that they had learned
        self._ahead: Future[dict[_Key, list[Rollout]]] | None = None
        self._finished, self._cancelled = 0, threading.Event()
        self._failure: CleanStop | None = None
        self._weights: dict[int, list[Tensor]] = {}  # this rank's part of the trained weights, by version, on the host

    def sample_ahead(self, policy: Policy, step: int, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on the next step's requests, with the weights that `step` is about to change."""
        try:
            self._serving, self._version = self._serve(), step
        except CleanStop as stop:  # the EMA has moved, so this step must be finished first
            self._failure = stop
            return
        self._keep_weights(policy, step)
        self._finished = 0
        self._cancelled.clear()
        thread = ThreadPoolExecutor(1, "lit-reason-lag")
        self._ahead = thread.submit(self._sample, requests, sampling, self._progress)
        thread.shutdown(wait=False)

    @contextmanager
    def serving(self, step: int, upcoming: Upcoming) -> Iterator[None]:
        """A step calls `sample` inside this block."""
        if self._failure:
            raise self._failure
        try:
            if not self._serving:
                self._serving, self._version = self._serve(), step
            yield
        except BaseException as error:
            self.abandon(error)
            raise
        self.stop()

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        """What was sampled ahead, once it is ready. The rest is sampled now."""
        ready = self._wait(progress)
        missing = [request for request in requests if _key(request) not in ready]
        found = ready | (self._sample(missing, sampling, progress) if missing else {})
        return [found[_key(request)] for request in requests]

    def pause(self) -> None:
        """Let the sampling finish and keep its rollouts, so that an evaluation can have the present weights."""
        ranks = self.collector.ranks
        if self._serving:
            ranks.each(lambda: len(self._wait(lambda _: ranks.cancel_if_signalled())))
        self._leave()

    def stop(self) -> None:
        """Drop what was sampled ahead and is not needed. Whether it is needed never depends on its length."""
        self._cancel()
        self._leave()

    def abandon(self, error: BaseException) -> None:
        """After an error that other ranks may not share."""
        self._cancel()
        serving, self._serving, self._failure, self._weights = self._serving, None, None, {}
        if serving:
            serving.__exit__(type(error), error, error.__traceback__)

    def weights_of(self, policy: Policy, version: int) -> AbstractContextManager[None]:
        """Inside the block, the policy has the weights that sampled the last step's rollouts ahead."""
        return policy.trained_set_to(self._weights.pop(version))

    def _keep_weights(self, policy: Policy, step: int) -> None:
        with self.collector.stages("sync"):
            self._weights = {version: kept for version, kept in self._weights.items() if version == step - 1}
            self._weights[step] = policy.copy_of_trained()

    def _leave(self) -> None:
        if self._serving:
            self.collector.ranks.gather(None)  # no rank samples any more
            serving, self._serving = self._serving, None
            serving.close()

    def _sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> dict[_Key, list[Rollout]]:
        groups = zip(requests, self.collector.sampler.sample(requests, sampling, progress), strict=True)
        return {_key(request): [replace(each, version=self._version) for each in group] for request, group in groups}

    def _progress(self, finished: int) -> None:
        self._finished = finished
        if self._cancelled.is_set():
            raise CancelledError

    def _wait(self, progress: Callable[[int], None]) -> dict[_Key, list[Rollout]]:
        while self._ahead and not wait([self._ahead], 0.1).done:
            progress(self._finished)
        return self._ahead.result() if self._ahead else {}

    def _cancel(self) -> None:
        if self._ahead:
            self._cancelled.set()
            wait([self._ahead])
            self._ahead = None


def _key(request: Request) -> _Key:
    """A callback may have changed the budget since, and then the prompt is sampled again."""
    return request.seeds, request.limit, request.prompt_tokens.tobytes()
