"""Pruning: the policy learns its own right replies, less their waste.

loss = the mean of -weight * logp over the tokens of the pruned replies
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.methods.cuts import Thought, find_cuts
from lit_reason.methods.forms import Form, with_thinking, without_thinking
from lit_reason.methods.method import Experience, Supervised
from lit_reason.methods.sentences import Sentences, ThinkingReply
from lit_reason.methods.skipping import Skipped, skip_if_needless
from lit_reason.methods.step import Step
from lit_reason.methods.waste import filler_words
from lit_reason.records import Group, Problem, Prompt, Rollout
from lit_reason.rl.micro_batches import samples_of, shared_prefix_length
from lit_reason.seeds import derive_seed
from lit_reason.step.forcing import Forcing
from lit_reason.step.replies import ReplyReader
from lit_reason.tasks.agree import AgreeTask

_FORCED_ANSWERS = 3  # all must be right, as one may be by luck
# The token that skips the thinking stands among many that the model would write anyway, so at first it weighs more.
# Where thinking is only cut, such a weight teaches the model to stop too soon.
_FIRST_SKIP_WEIGHT = 16

Right = list[tuple[Group, Rollout]]  # the rollouts that are right and finished, each with its group


@dataclass
class Prune(Supervised):
    """Learn the right rollouts, without the thinking and the sentences that the model does not need.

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
            skipped = skip_if_needless(groups, step, reader)
            right = _right_rollouts(skipped.groups if skipped else groups)
            forms = _skipping_forms(right, skipped, step, reader) if skipped else _forms(right, groups, step, reader)
        pruned = _first_right(right, forms, step, reader)
        kept = [group for group, form in pruned for _ in range(form.times)]
        np.random.default_rng(derive_seed(step.data.seed, "prune", step.llm.step)).shuffle(kept)
        weights = _skipping_weights(kept, reader.encode(skipped.opening)) if skipped else [np.ones(1)] * len(kept)
        metrics = {"train/pruned_share": _pruned_share(groups, pruned)} if pruned else {}
        return Experience(self.problems, groups, kept, samples_of(kept, weights), [np.ones(1)] * len(kept), metrics)


def _right_rollouts(groups: list[Group]) -> Right:
    return [
        (group, rollout)
        for group in groups
        for rollout, correct in zip(group.rollouts, group.correct[:, 0], strict=True)
        if correct and rollout.stopped
    ]


def _forms(right: Right, groups: list[Group], step: Step, reader: ReplyReader) -> list[Iterator[Form]]:
    """Each reply's forms, from the shortest to the whole."""
    marks, filler = reader.encoder.marks, _filler(groups)
    texts = [reader.text_of(rollout) for _, rollout in right]
    thinking = {index: reply for index, text in enumerate(texts) if (reply := ThinkingReply.of(text, marks))}
    thoughts = {index: Thought(right[index][0].prompt, reply.thinking) for index, reply in thinking.items()}
    cuts = find_cuts(thoughts, functools.partial(_forced_right, step, reader))

    def forms(index: int) -> Iterator[Form]:
        problem = right[index][0].prompt.problems[0]
        if index in thinking:
            yield from with_thinking(thinking[index], cuts[index], problem, keeps_said=_is_logged(problem, step))
        else:
            yield from without_thinking(Sentences.of(texts[index], marks), problem, filler)
        yield Form(texts[index])

    return list(map(forms, range(len(right))))


def _skipping_forms(right: Right, skipped: Skipped, step: Step, reader: ReplyReader) -> list[Iterator[Form]]:
    filler = _filler(skipped.groups)

    def forms(group: Group, rollout: Rollout) -> Iterator[Form]:
        problem, text = group.prompt.problems[0], reader.text_of(rollout)
        shorter = without_thinking(Sentences.of(text, reader.encoder.marks), problem, filler)
        if not _is_logged(problem, step):
            yield from shorter
        yield Form(text)

    return list(itertools.starmap(forms, right))


def _filler(groups: list[Group]) -> set[str]:
    return filler_words((group.prompt.problems[0], text) for group in groups for (text,) in group.texts)


def _is_logged(problem: Problem, step: Step) -> bool:
    """A log's callers may read more of what follows the thinking than the answer that is compared."""
    return isinstance(step.collector.task_of(problem), AgreeTask)


def _forced_right(step: Step, reader: ReplyReader, begun: Sequence[tuple[Prompt, str]]) -> list[bool]:
    """Whether the policy is right each time that it is made to answer after a text."""
    given = [(prompt, Rollout.written(reader.encode(text), stopped=False)) for prompt, text in begun]
    forcing = Forcing(step.llm.source.context_window, step.llm.limits.answer_tokens)
    groups = step.collector.forced(given, _FORCED_ANSWERS, forcing, step.sampling)
    return [bool(group.correct.all()) for group in groups]


def _first_right(
    right: Right, forms: list[Iterator[Form]], step: Step, reader: ReplyReader
) -> list[tuple[Group, Form]]:
    """Each reply's shortest form that the task still finds right."""
    found: dict[int, tuple[Group, Form]] = {}
    waiting = list(range(len(right)))
    while tried := {index: form for index in waiting for form in itertools.islice(forms[index], 1)}:
        given = []
        for index, form in tried.items():
            group, sampled = right[index]
            tokens = np.concatenate([reader.encode(form.text), sampled.tokens[-1:]])  # with its own stop token
            given.append((group.prompt, Rollout.written(tokens, stopped=True)))
        for (index, form), group in zip(tried.items(), step.collector.graded(given, step.sampling), strict=True):
            found[index] = group, form
        waiting = [index for index in tried if not found[index][0].correct.all()]
    return [found[index] for index in range(len(right))]


def _skipping_weights(lessons: list[Group], opening: np.ndarray) -> list[np.ndarray]:
    """Each lesson's, in the shape [1, tokens]."""
    found = []
    for group, weight in zip(lessons, np.linspace(_FIRST_SKIP_WEIGHT, 1, len(lessons)), strict=True):
        [rollout] = group.rollouts
        weights = np.ones((1, len(rollout.tokens)))
        weights[0, shared_prefix_length([rollout.tokens, opening])] = weight
        found.append(weights)
    return found


def _pruned_share(groups: list[Group], pruned: list[tuple[Group, Form]]) -> float:
    """Of the tokens of a mean right rollout, as it was first sampled."""
    sampled = [len(rollout.tokens) for _, rollout in _right_rollouts(groups)]
    return float(1 - np.mean([group.lengths[0] for group, _ in pruned]) / np.mean(sampled))
