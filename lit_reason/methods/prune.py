"""Pruning: the policy learns its own right replies, less their waste.

loss = the mean of -logp over the tokens of the pruned replies
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.methods.cuts import Cut, Thought, find_cuts
from lit_reason.methods.method import Experience, Supervised
from lit_reason.methods.sentences import Sentences, ThinkingReply
from lit_reason.methods.step import Step
from lit_reason.methods.waste import arrivals, closings, filler_words, needed, select, statements
from lit_reason.records import Group, Problem, Prompt, Rollout
from lit_reason.rl.micro_batches import samples_of
from lit_reason.seeds import derive_seed
from lit_reason.step.forcing import Forcing
from lit_reason.step.replies import ReplyReader
from lit_reason.tasks.agree import AgreeTask

# Most right replies are to easy problems, and would teach the hard ones to stop after one step.
_TIMES_WITH_STEPS = 3
_FORCED_ANSWERS = 3  # all must be right, as one may be by luck

Form = tuple[str, int]  # a reply, and how many times it is learned


@dataclass
class Prune(Supervised):
    """Learn the right rollouts, without the sentences that add nothing or that follow the answer.

    Args:
        problems: How many to sample in a step, in place of --data.prompts_per_step.
    """

    steps: int | None = 1
    problems: int = 256
    usual_rates = (1e-5, 4e-4)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.problems >= 1, "--methods.problems must be 1 or more")

    def prepare(self, llm: LLM, data: ProblemDataModule) -> None:
        tasks = [data.task, *data.tasks.values()]
        require(not any(task.tool_use for task in tasks), "pruning cannot shorten episodes: use --config brevity")
        require(data.problems_per_prompt == 1, "pruning reads one answer in a reply: to pack, use --config brevity")

    def prompts(self, configured: int) -> int:
        return self.problems

    def experience(self, step: Step) -> Experience:
        reader = ReplyReader(step.llm.encoder, step.sampling.stop_ids, lenient=False)
        with step.serving():
            groups = step.sample(step.data.prompts(step.llm.step, count=self.problems), stored=True)
            right = [
                (group, rollout)
                for group in groups
                for rollout, correct in zip(group.rollouts, group.correct[:, 0], strict=True)
                if correct and rollout.stopped
            ]
            filler = filler_words((group.prompt.problems[0], text) for group in groups for (text,) in group.texts)
            forms = _all_forms(right, filler, step, reader)
        pruned = _first_right(right, forms, step, reader)
        lessons = [group for group, times in pruned for _ in range(times)]
        order = np.random.default_rng(derive_seed(step.data.seed, "prune", step.llm.step)).permutation(len(lessons))
        kept = [lessons[index] for index in order]
        ones = [np.ones(1)] * len(kept)
        before = sum(len(rollout.tokens) for _, rollout in right)
        metrics = {"train/pruned_share": 1 - sum(group.lengths[0] for group, _ in pruned) / before} if pruned else {}
        return Experience(self.problems, groups, kept, samples_of(kept, ones), ones, metrics)


def _all_forms(
    right: list[tuple[Group, Rollout]], filler: set[str], step: Step, reader: ReplyReader
) -> list[Iterator[Form]]:
    """Each reply's forms, from the shortest to the whole."""
    marks = reader.encoder.marks
    texts = [reader.text_of(rollout) for _, rollout in right]
    thinking = {index: reply for index, text in enumerate(texts) if (reply := ThinkingReply.of(text, marks))}
    thoughts = {
        index: Thought(right[index][0].prompt, reply.thinking, solved=bool(right[index][0].correct.all()))
        for index, reply in thinking.items()
    }
    cuts = find_cuts(thoughts, functools.partial(_forced_right, step, reader))

    def forms(index: int) -> Iterator[Form]:
        problem = right[index][0].prompt.problems[0]
        if index in thinking:
            # A log's callers may read more of a reply than the answer that is compared.
            is_logged = isinstance(step.collector.task_of(problem), AgreeTask)
            yield from _with_thinking(thinking[index], cuts[index], problem, filler, keeps_said=is_logged)
        else:
            yield from _without_thinking(Sentences.of(texts[index], marks), problem, filler)
        yield texts[index], 1

    return list(map(forms, range(len(right))))


def _without_thinking(sentences: Sentences, problem: Problem, filler: set[str]) -> Iterator[Form]:
    choices, results = select(sentences.texts, problem, filler, sentences.before_last_block)
    for kept in choices:
        yield sentences.only(set(kept)), _TIMES_WITH_STEPS if results > 1 else 1


def _with_thinking(
    reply: ThinkingReply, cut: Cut, problem: Problem, filler: set[str], keeps_said: bool
) -> Iterator[Form]:
    """Where the thinking has stated the answer, the rest of the reply need only repeat it."""
    thinking = reply.thinking.first(cut.sentences)
    thought = thinking.reply
    if cut.is_easy and arrivals(thinking.texts, problem):
        thought = thinking.only(set(needed(thinking.texts, problem, filler)))
    if statements(thinking.texts, problem) and not keeps_said:
        for closing in closings(reply.said.texts, problem):
            yield thought + reply.closing + reply.said.paragraph_of(closing).strip(), 1
    yield thought + reply.closing + reply.said.reply, 1


def _forced_right(step: Step, reader: ReplyReader, begun: Sequence[tuple[Prompt, str]]) -> list[bool]:
    """Whether the policy is right each time that it is made to answer after a text."""
    given = [(prompt, Rollout.written(reader.encode(text), stopped=False)) for prompt, text in begun]
    forcing = Forcing(step.llm.source.context_window, step.llm.limits.answer_tokens)
    groups = step.collector.forced(given, _FORCED_ANSWERS, forcing, step.sampling)
    return [bool(group.correct.all()) for group in groups]


def _first_right(
    right: list[tuple[Group, Rollout]], forms: list[Iterator[Form]], step: Step, reader: ReplyReader
) -> list[tuple[Group, int]]:
    """Each reply's shortest form that the task still finds right, and how many times it is learned."""
    found: dict[int, tuple[Group, int]] = {}
    waiting = list(range(len(right)))
    while tried := {index: form for index in waiting for form in itertools.islice(forms[index], 1)}:
        given = []
        for index, (text, _) in tried.items():
            group, sampled = right[index]
            tokens = np.concatenate([reader.encode(text), sampled.tokens[-1:]])  # with its own stop token
            given.append((group.prompt, Rollout.written(tokens, stopped=True)))
        for (index, (_, times)), group in zip(tried.items(), step.collector.graded(given, step.sampling), strict=True):
            found[index] = group, times
        waiting = [index for index in tried if not found[index][0].correct.all()]
    return [found[index] for index in range(len(right))]
