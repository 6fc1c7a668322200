"""Pruning: the policy learns its own right replies, less their waste.

loss = the mean of -logp over the tokens of the pruned replies
"""

from dataclasses import dataclass

import numpy as np

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.methods.method import Experience, Method
from lit_reason.methods.sentences import Sentences
from lit_reason.methods.step import Step
from lit_reason.methods.waste import filler_words, select
from lit_reason.records import Group, Prompt, Rollout
from lit_reason.rl.losses import Loss
from lit_reason.rl.micro_batches import samples_of
from lit_reason.rl.on_policy_sft import CrossEntropy
from lit_reason.seeds import derive_seed
from lit_reason.step.replies import ReplyReader

# Most right replies are to easy problems, and would teach the hard ones to stop after one step.
_TIMES_WITH_STEPS = 3


@dataclass
class Prune(Method):
    """Learn the right rollouts, without the sentences that add nothing or that follow the answer."""

    def prepare(self, llm: LLM, data: ProblemDataModule) -> None:
        tasks = [data.task, *data.tasks.values()]
        require(not any(task.tool_use for task in tasks), "prune cannot shorten episodes: use --config recommended")
        require(data.problems_per_prompt == 1, "prune reads one answer in a reply: set --data.problems_per_prompt=1")

    def loss(self, configured: Loss) -> Loss:
        return CrossEntropy(kl=configured.kl, average="token")

    def experience(self, step: Step) -> Experience:
        with step.serving():
            groups = step.sample(step.prompts)
        right = [
            (group.prompt, rollout)
            for group in groups
            for rollout, correct in zip(group.rollouts, group.correct[:, 0], strict=True)
            if correct and rollout.stopped
        ]
        filler = filler_words((group.prompt.problems[0], text) for group in groups for (text,) in group.texts)
        pruned = _pruned(right, filler, step)
        lessons = [group for group, times in pruned for _ in range(times)]
        order = np.random.default_rng(derive_seed(step.data.seed, "prune", step.llm.step)).permutation(len(lessons))
        kept = [lessons[index] for index in order]
        ones = [np.ones(1)] * len(kept)
        before = sum(len(rollout.tokens) for _, rollout in right)
        metrics = {"train/pruned_share": 1 - sum(group.lengths[0] for group, _ in pruned) / before} if pruned else {}
        return Experience(len(step.prompts), groups, kept, samples_of(kept, ones), ones, metrics)


def _pruned(right: list[tuple[Prompt, Rollout]], filler: set[str], step: Step) -> list[tuple[Group, int]]:
    """Each reply's shortest form that the task still finds right, and how many times it is learned."""
    reader = ReplyReader(step.llm.encoder, step.sampling.stop_ids, lenient=False)
    forms = [_forms(prompt, rollout, filler, reader) for prompt, rollout in right]
    found: dict[int, tuple[Group, int]] = {}
    while tried := {index: own.pop(0) for index, own in enumerate(forms) if own and index not in found}:
        given = [(right[index][0], rollout) for index, (rollout, _) in tried.items()]
        for (index, (_, times)), group in zip(tried.items(), step.collector.graded(given, step.sampling), strict=True):
            if group.correct.all() or not forms[index]:
                found[index] = group, times
    return [found[index] for index in range(len(right))]


def _forms(prompt: Prompt, rollout: Rollout, filler: set[str], reader: ReplyReader) -> list[tuple[Rollout, int]]:
    """From the shortest to the whole reply."""
    sentences = Sentences.of(reader.text_of(rollout), reader.encoder.marks)
    choices, results = select(sentences.texts, prompt.problems[0], filler)
    texts = [(sentences.only(set(kept)), _TIMES_WITH_STEPS if results > 1 else 1) for kept in choices]
    return [(_as_rollout(text, rollout, reader), times) for text, times in [*texts, (sentences.reply, 1)]]


def _as_rollout(text: str, sampled: Rollout, reader: ReplyReader) -> Rollout:
    """It ends with the sampled rollout's own stop token."""
    tokens = np.concatenate([reader.encode(text), sampled.tokens[-1:]])
    return Rollout(tokens, np.full(len(tokens), np.nan, np.float32), stopped=True)
