"""Many episodes at once: each goes back to the sampler as soon as its own tools have answered."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any

from lit_reason.records import Rollout
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.step.episodes.episode import EpisodeRequest, Steps, play
from lit_reason.step.episodes.workers import Worker, end_workers, release_worker, take_worker
from lit_reason.step.replies import ReplyReader
from lit_reason.tasks.scoring import checked_score

_POLL_SECONDS = 0.1
_QUICK_SECONDS = 0.01  # the sampler waits this long for a call, so that quick tools keep its batches full
_PLAIN_AT_ONCE = 256


def stream_episodes(
    sampler: Sampler,
    reader: ReplyReader,
    requests: Iterable[Request],
    sampling: Sampling,
    progress: Callable[[int], None],
) -> Iterator[tuple[int, list[Rollout]]]:
    """As `Sampler.stream`, where some requests may be for episodes."""
    runner = _Runner(requests, reader, progress)
    try:
        while runner.start_stream():
            for number, rollouts in sampler.stream(runner, sampling, runner.tick):
                runner.answer(number, rollouts)
                yield from runner.take_groups()
            yield from runner.take_groups()
    finally:
        end_workers([each.worker for each in runner.open if each.worker])


@dataclass(eq=False)
class _Open:
    """An episode that has begun, or a whole request that has no tools."""

    index: int
    member: int
    request: Any
    steps: Steps
    worker: Worker | None = None
    called_at: float = 0.0


class _Runner:
    """The sampler's iterator of requests. It runs dry while the sampler has work, and else it waits for a tool."""

    def __init__(self, requests: Iterable[Request], reader: ReplyReader, progress: Callable[[int], None]) -> None:
        self.open: set[_Open] = set()
        self._reader = reader
        self._progress = progress
        self._waiting = (
            (index, member, request)
            for index, request in enumerate(requests)
            for member in range(len(request.seeds) if isinstance(request, EpisodeRequest) else 1)
        )
        self._has_more = True
        self._room = 1  # until a request tells
        self._ready: deque[tuple[_Open, Request]] = deque()
        self._sent: dict[int, _Open] = {}
        self._calls: dict[futures.Future[Any], _Open] = {}
        self._ended: list[tuple[_Open, Rollout, Any]] = []  # with the environment's reward
        self._members: dict[int, dict[int, Rollout]] = {}
        self._groups: list[tuple[int, list[Rollout]]] = []
        self._finished = 0

    def start_stream(self) -> bool:
        """False once all is done."""
        self._numbers = itertools.count()
        return self._has_more or bool(self.open)

    def __iter__(self) -> Iterator[Request]:
        return self

    def __next__(self) -> Request:
        while True:
            self._begin_more()
            self._hear_from_tools()
            self._grade()
            if self._ready:
                each, request = self._ready.popleft()
                self._sent[next(self._numbers)] = each
                return request
            if self._sent or not (self.open or self._has_more):
                raise StopIteration
            self.tick()

    def tick(self, _: int = 0) -> None:
        self._progress(self._finished)

    def answer(self, number: int, rollouts: list[Rollout]) -> None:
        self._advance(self._sent.pop(number), rollouts)

    def take_groups(self) -> list[tuple[int, list[Rollout]]]:
        groups, self._groups = self._groups, []
        return groups

    def _begin_more(self) -> None:
        while self._has_more and len(self.open) < self._room:
            if not (found := next(self._waiting, None)):
                self._has_more = False
                return
            _, member, request = found
            if isinstance(request, EpisodeRequest):
                self._room = request.tool_use.concurrency
                worker = take_worker(request.tool_use.factory(request.problem))
                each = _Open(*found, play(request, request.seeds[member], worker, self._reader), worker)
            else:
                self._room = _PLAIN_AT_ONCE
                each = _Open(*found, _plain(request))
            self.open.add(each)
            self._advance(each, None)

    def _advance(self, each: _Open, value: Any) -> None:
        try:
            wanted = each.steps.send(value)
        except StopIteration as end:
            if each.worker:
                rollout, reward = end.value
                self._ended.append((each, rollout, reward))
            else:
                self.open.remove(each)
                self._finished += len(end.value)
                self._groups.append((each.index, end.value))
            return
        if not isinstance(wanted, Request):
            assert each.worker
            each.called_at = time.monotonic()
            self._calls[each.worker.submit(wanted)] = each
        elif value is None:
            self._ready.append((each, wanted))
        else:  # before first turns, while the cache still holds its context
            self._ready.appendleft((each, wanted))

    def _hear_from_tools(self) -> None:
        if self._calls and not (self._ready or self._ended):
            latest = max(each.called_at for each in self._calls.values())
            seconds = latest + _QUICK_SECONDS - time.monotonic() if self._sent else _POLL_SECONDS
            futures.wait(self._calls, max(seconds, 0), futures.FIRST_COMPLETED)
        for future, each in list(self._calls.items()):
            ended = future
            if not future.done():
                if time.monotonic() < each.called_at + (timeout := each.request.task.timeout):
                    continue
                assert each.worker
                each.worker.give_up()
                ended = futures.Future()
                ended.set_exception(TimeoutError(f"no result within {timeout:g} seconds"))
            del self._calls[future]
            self._advance(each, ended)

    def _grade(self) -> None:
        """What needs the environment is scored now, before another episode resets it."""
        ended, self._ended = self._ended, []
        for task in dict.fromkeys(each.request.task for each, _, _ in ended):
            own = [item for item in ended if item[0].request.task is task]
            graded = self._graded(own) if own[0][0].request.is_scored else [rollout for _, rollout, _ in own]
            for (each, _, _), rollout in zip(own, graded, strict=True):
                self._close(each, rollout)

    def _graded(self, ended: list[tuple[_Open, Rollout, Any]]) -> list[Rollout]:
        """As in TRL, the task's score and the environment's reward add up. An episode is solved if each passes."""
        task = ended[0][0].request.task
        scores, correct = task.grade([self._completion(each, rollout) for each, rollout, _ in ended])
        graded = []
        for (_, rollout, reward), *own in zip(ended, scores, correct, strict=True):
            parts = [own, checked_score("environment", reward, task.pass_score)]
            parts = [part for part in parts if not math.isnan(part[0])]
            grade = (sum(part[0] for part in parts), all(part[1] for part in parts)) if parts else (math.nan, False)
            assert rollout.episode
            graded.append(replace(rollout, episode=replace(rollout.episode, grade=grade)))
        return graded

    def _completion(self, each: _Open, rollout: Rollout) -> Any:
        request = each.request
        reply = self._reader.read(rollout, request.prompt, request.prompt_tokens, request.task)
        assert each.worker
        [completion] = reply.completions(request.completion, drafts=False)
        return replace(completion, environment=each.worker.environment)

    def _close(self, each: _Open, rollout: Rollout) -> None:
        assert each.worker
        self.open.remove(each)
        release_worker(each.worker)
        self._finished += 1
        members = self._members.setdefault(each.index, {})
        members[each.member] = rollout
        if len(members) == len(each.request.seeds):
            self._groups.append((each.index, [members[member] for member in sorted(self._members.pop(each.index))]))


def _plain(request: Request) -> Steps:
    return (yield request)
