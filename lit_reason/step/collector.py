"""From prompts to replies and graded groups, for training, evaluation and prediction alike."""

import functools
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from lit_reason.errors import require
from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat
from lit_reason.ranks import Ranks
from lit_reason.records import Chat, Group, Problem, Prompt, Rollout
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.seeds import derive_seed
from lit_reason.step.episodes.dialogue import schemas
from lit_reason.step.episodes.episode import EpisodeRequest
from lit_reason.step.episodes.runner import stream_episodes
from lit_reason.step.forcing import Draft, Forcing, joint_request
from lit_reason.step.prompting import ChatEncoder
from lit_reason.step.replies import Reply, ReplyReader
from lit_reason.step.stages import Stages
from lit_reason.tasks import Completion, Task
from lit_reason.tasks.environment import needs_environment
from lit_reason.tasks.tool_use import NOT_PACKABLE

_CONTROL = [{"role": "user", "content": "What is 1 + 1?"}]

Key = TypeVar("Key")
# As `Sampler.stream`.
Stream = Callable[[Iterable[Request], Sampling, Callable[[int], None]], Iterator[tuple[int, list[Rollout]]]]


@dataclass
class _Asked:
    """A prompt that has been sent, until its replies are whole."""

    key: Any
    prompt: Prompt
    request: Request
    drafts: list[Draft] = field(default_factory=list)
    forcing: int = 0  # the drafts that wait for an ending


@dataclass
class Collector:
    encoder: PromptEncoder
    sampler: Sampler
    task: Task
    ranks: Ranks = field(default_factory=Ranks)
    stages: Stages = field(default_factory=Stages)
    tasks: Mapping[str, Task] = field(default_factory=dict)  # by source, in place of `task`
    progress: tuple[int, int] = (0, 0)  # the steps done and planned, which a reward function may ask for
    steps_per_epoch: float = math.inf
    context_window: int = sys.maxsize  # which an episode may fill
    scores: bool = True  # False in prediction, where an episode's end calls no reward

    @property
    def has_episodes(self) -> bool:
        return any(task.tool_use for task in (self.task, *self.tasks.values()))

    def task_of(self, problem: Problem) -> Task:
        return self.tasks.get(problem.source, self.task)

    def chat(self, problems: Sequence[Problem]) -> Chat:
        wording = self.encoder.wording
        task = self.task_of(problems[0])
        messages = task.prompt(problems, PromptFormat() if task.own_prompt else wording)
        require(len(problems) == 1 or not task.tool_use, NOT_PACKABLE)
        tools = schemas(task.tool_use, problems[0]) if task.tool_use else problems[0].tools
        return Chat(wording.with_brief_text(messages), wording.thinking, tools)

    def collect(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        limit_for: Callable[[int], int],
        sampling: Sampling,
        sample: Callable[..., list[list[Rollout]]] | None = None,
    ) -> list[Group | None]:
        """For training: each prompt's group, on every rank. `sample` takes the place of the sampler's.

        `limit_for` takes a prompt's length. Where it gives 0, the prompt's group is None.
        """

        def work(share: Sequence[Prompt]) -> list[Group | None]:
            requests = self.requests(share, group_size, limit_for)
            fitting = [(prompt, request) for prompt, request in zip(share, requests, strict=True) if request.limit]
            with self.stages("sample"):
                progress = functools.partial(self._progress, len(fitting) * group_size)
                sampled = (sample or self._sample)([request for _, request in fitting], sampling, progress)
            with self.stages("grade"):
                replies = [self._read(reader, *asked, own) for asked, own in zip(fitting, sampled, strict=True)]
                groups = self.grade(replies, drafts=True)
            return [_if_begun(next(groups)) if request.limit else None for request in requests]

        reader = ReplyReader(self.encoder, sampling.stop_ids, lenient=False)
        return self.ranks.map(work, prompts)

    def _sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        if not self.has_episodes:
            return self.sampler.sample(requests, sampling, progress)
        groups = dict(self._stream(requests, sampling, progress))
        return [groups[index] for index in range(len(requests))]

    def _stream(
        self, requests: Iterable[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        if not self.has_episodes:
            return self.sampler.stream(requests, sampling, progress)
        reader = ReplyReader(self.encoder, sampling.stop_ids, lenient=False)
        return stream_episodes(self.sampler, reader, requests, sampling, progress)

    def graded(self, given: Sequence[tuple[Prompt, Rollout]], sampling: Sampling) -> list[Group]:
        """A group of one for each rollout that already exists, on every rank."""
        require(
            all(rollout.episode or not self.task_of(prompt.problems[0]).tool_use for prompt, rollout in given),
            "a stored reply is no episode, so it cannot be learned with --task.tools or --task.environment: "
            "use a method that samples",
        )

        def work(share: Sequence[tuple[Prompt, Rollout]]) -> list[Group]:
            requests = self.requests([prompt for prompt, _ in share], 1, lambda _: 1)
            pairs = zip(share, requests, strict=True)
            replies = [self._read(reader, prompt, request, [rollout]) for (prompt, rollout), request in pairs]
            return list(self.grade(replies, drafts=False))

        reader = ReplyReader(self.encoder, sampling.stop_ids, lenient=False)
        with self.stages("grade"):
            return self.ranks.map(work, given)

    def forced(
        self, given: Sequence[tuple[Prompt, Rollout]], times: int, forcing: Forcing, sampling: Sampling
    ) -> list[Group]:
        """For each unfinished rollout of one problem, a group of its forced answers, on every rank."""

        def drafts_of(prompt: Prompt, rollout: Rollout) -> tuple[Draft, ...]:
            [request] = self.requests([prompt], times, lambda _: 1)
            [reply] = self._read(reader, prompt, request, [rollout])
            return tuple(Draft(forcing, reader, self.task_of(prompt.problems[0]), reply, at) for at in request.seeds)

        def work(share: Sequence[tuple[Prompt, Rollout]]) -> list[Group]:
            drafts = list(itertools.starmap(drafts_of, share))
            asked = {own: request for own in drafts if (request := joint_request(own))}
            with self.stages("sample"):
                progress = functools.partial(self._progress, len(asked) * times)
                endings = self.sampler.sample(list(asked.values()), sampling, progress)
            for draft, ending in zip(itertools.chain(*asked), itertools.chain(*endings), strict=True):
                draft.add([ending])
            with self.stages("grade"):
                return list(self.grade([[draft.reply for draft in own] for own in drafts], drafts=False))

        reader = ReplyReader(self.encoder, sampling.stop_ids, lenient=False)
        return self.ranks.map(work, given)

    def stream(
        self,
        prompts: Iterable[tuple[Key, Prompt]],
        limit_for: Callable[[int], int],
        sampling: Sampling,
        lenient: bool,
        forcing: Forcing | None = None,
    ) -> Iterator[tuple[Key, Reply]]:
        """For prediction: one reply to each prompt. One that does not fit, or that a server refuses, is left out."""
        control = self._request(Chat(_CONTROL, self.encoder.wording.thinking), 0, 1, limit_for)

        def progress(finished: int) -> None:
            self.stages.show(f"sample {finished}")

        for key, replies in self.replies(prompts, 1, limit_for, sampling, lenient, forcing, progress, control=control):
            yield from ((key, reply) for reply in replies)

    def replies(
        self,
        prompts: Iterable[tuple[Key, Prompt]],
        samples: int,
        limit_for: Callable[[int], int],
        sampling: Sampling,
        lenient: bool,
        forcing: Forcing | None,
        progress: Callable[[int], None],
        stream: Stream | None = None,
        control: Request | None = None,
    ) -> Iterator[tuple[Key, list[Reply]]]:
        """Each prompt's key and replies as they end, in this process alone. A prompt that does not fit gets none."""
        reader = ReplyReader(self.encoder, sampling.stop_ids, lenient)
        waiting = iter(prompts)
        endings: deque[tuple[_Asked, Draft, Request]] = deque()  # forced answers go before new prompts
        unfitting: list[Key] = []

        def requests(sent: dict[int, tuple[_Asked, Draft | None]]) -> Iterator[Request]:
            numbers = itertools.count()
            while endings or (item := next(waiting, None)):
                if endings:
                    asked, draft, request = endings.popleft()
                    sent[next(numbers)] = asked, draft
                    yield replace(request, control=control)
                    continue
                assert item
                key, prompt = item
                [request] = self.requests([prompt], samples, limit_for)
                if not request.limit:
                    unfitting.append(key)
                    continue
                if forcing:
                    request = forcing.leaving_room(request, prompt, self.task_of(prompt.problems[0]))
                sent[next(numbers)] = _Asked(key, prompt, request), None
                yield replace(request, control=control)

        def force(asked: _Asked, draft: Draft) -> None:
            if request := draft.next_request():
                asked.forcing += 1
                endings.append((asked, draft, request))

        # The last prompts' endings come too late for their stream, and get another.
        while True:
            sent: dict[int, tuple[_Asked, Draft | None]] = {}
            with self.stages("sample"):
                for number, rollouts in (stream or self._stream)(requests(sent), sampling, progress):
                    asked, draft = sent.pop(number)
                    if draft:
                        asked.forcing -= 1
                        draft.add(rollouts)
                        force(asked, draft)
                    elif forcing:
                        task = self.task_of(asked.prompt.problems[0])
                        replies = self._read(reader, asked.prompt, asked.request, rollouts)
                        for reply, seed in zip(replies, asked.request.seeds, strict=False):
                            asked.drafts.append(Draft(forcing, reader, task, reply, seed))
                            force(asked, asked.drafts[-1])
                    else:
                        yield asked.key, self._read(reader, asked.prompt, asked.request, rollouts)
                    if forcing and not asked.forcing:
                        yield asked.key, [each.reply for each in asked.drafts]
            if not endings:
                break
        yield from ((key, []) for key in unfitting)

    def _read(self, reader: ReplyReader, prompt: Prompt, request: Request, rollouts: list[Rollout]) -> list[Reply]:
        task = self.task_of(prompt.problems[0])
        return [reader.read(rollout, prompt, request.prompt_tokens, task) for rollout in rollouts]

    def take_grader_failures(self) -> int:
        """The answers that met the grader's limits on all ranks since the last call."""
        failures, self.task.grader.failures = self.task.grader.failures, 0
        return sum(self.ranks.gather(failures))

    def requests(self, prompts: Sequence[Prompt], group_size: int, limit_for: Callable[[int], int]) -> list[Request]:
        requests = [self._request(self.chat(each.problems), each.seed, group_size, limit_for) for each in prompts]
        return list(map(self._for_task, requests, prompts))

    def _for_task(self, request: Request, prompt: Prompt) -> Request:
        if not (task := self.task_of(prompt.problems[0])).tool_use:
            return request
        return EpisodeRequest(
            **vars(request),
            prompt=prompt,
            task=task,
            chat_of=self.chat,
            context_window=self.context_window,
            completion=self._blank_completion(),
            is_scored=self.scores and needs_environment(task),
        )

    def _blank_completion(self) -> Completion:
        """It has only what a reward function may ask of the run."""
        run = *self.progress, self.sampler.workload.folder, self.progress[0] / self.steps_per_epoch
        return Completion(Problem("", ""), "", None, (), *run)

    def _request(self, chat: Chat, seed: int, group_size: int, limit_for: Callable[[int], int]) -> Request:
        sent = self.encoder.as_sent(chat) if isinstance(self.encoder, ChatEncoder) else None
        tokens = np.array(self.encoder.encode(chat), dtype=np.int32)
        seeds = tuple(derive_seed(seed, member) for member in range(group_size))
        return Request(tokens, seeds, limit_for(len(tokens)), sent)

    def _progress(self, total: int, finished: int) -> None:
        self.ranks.cancel_if_signalled()
        self.stages.show(f"sample {finished}/{total}")

    def grade(self, replies: list[list[Reply]], drafts: bool) -> Iterator[Group]:
        """A task gets all the replies of a source together, so that it can batch its work.

        `drafts` is for training, which also credits answers that `predict` would not return.
        """
        blank = self._blank_completion()
        completions = [each for reply in itertools.chain(*replies) for each in reply.completions(blank, drafts)]
        scores, correct = np.zeros(len(completions)), np.zeros(len(completions), bool)
        by_source: dict[str, list[int]] = {}
        for index, each in enumerate(completions):
            if each.episode and each.episode.grade:  # while its environment was still there
                scores[index], correct[index] = each.episode.grade
            else:
                by_source.setdefault(each.problem.source, []).append(index)
        for source, own in by_source.items():
            self.ranks.cancel_if_signalled()
            scores[own], correct[own] = self.tasks.get(source, self.task).grade([completions[index] for index in own])
        answers = np.array([each.answer for each in completions], dtype=object)
        ends = np.cumsum([len(own) * len(own[0].pieces) for own in replies], dtype=int)
        return map(_group, replies, *(np.split(values, ends) for values in (answers, scores, correct)))


def _if_begun(group: Group) -> Group | None:
    """An environment's observation may leave no room for a reply."""
    return None if any(each.episode and not each.episode.turns for each in group.rollouts) else group


def _group(replies: list[Reply], answers: np.ndarray, scores: np.ndarray, correct: np.ndarray) -> Group:
    return Group(
        prompt=replies[0].prompt,
        prompt_tokens=replies[0].prompt_tokens,
        rollouts=tuple(reply.rollout for reply in replies),
        texts=tuple(reply.texts for reply in replies),
        answers=tuple(map(tuple, answers.reshape(len(replies), -1))),
        scores=scores.reshape(len(replies), -1),
        correct=correct.reshape(len(replies), -1),
        reached=np.array([[piece.span is not None for piece in reply.pieces] for reply in replies]),
        spans=np.array([reply.spans for reply in replies]),
        lengths=np.array([reply.length for reply in replies]),
        well_formed=np.array([reply.well_formed for reply in replies]),
    )
