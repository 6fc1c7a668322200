"""Pruning: the policy learns its own right replies, less the passages that nothing later depends on.

A passage goes if the reply is still right without it, and the starting model is still sure of what later passages take
from it. So a restated question or a second check goes, and the step that works out a value stays.

loss = the mean of -weight * logp over the tokens of the pruned replies,   weight = 1 / the group's right rollouts
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.errors import require
from lit_reason.llm import LLM
from lit_reason.methods.method import Experience, Method
from lit_reason.methods.passages import Passages
from lit_reason.methods.step import Step
from lit_reason.records import Group, Prompt, Rollout
from lit_reason.rl.losses import Loss
from lit_reason.rl.micro_batches import TrainingSample, samples_of, shared_prefix_length
from lit_reason.rl.on_policy_sft import CrossEntropy
from lit_reason.step.replies import ReplyReader

_SURE = math.log(0.9)
_DOUBTFUL = math.log(0.5)


@dataclass(frozen=True)
class _Draft:
    """A right reply, as far as it has been pruned."""

    passages: Passages
    group: Group  # of that reply alone
    sure: np.ndarray  # [L] the starting model was sure of the token before any passage in front of it went

    @property
    def tokens(self) -> np.ndarray:
        return self.group.rollouts[0].tokens


@dataclass
class Prune(Method):
    """Learn the right rollouts, without what the starting model shows to be needless."""

    needs_reference = True

    def prepare(self, llm: LLM, data: ProblemDataModule) -> None:
        tasks = [data.task, *data.tasks.values()]
        require(not any(task.tool_use for task in tasks), "prune cannot shorten episodes: use --config recommended")

    def loss(self, configured: Loss) -> Loss:
        return CrossEntropy(kl=configured.kl, average="token")

    def experience(self, step: Step) -> Experience:
        with step.serving():
            groups = step.sample(step.prompts)
        # Taking only the shortest would favour skipped steps, and each step would build on the last one's.
        right = [(group, group.rollouts[member]) for group in groups for member in np.flatnonzero(_right(group))]
        kept = _Pruner(step).pruned([(group.prompt, rollout) for group, rollout in right])
        # Easy problems give most of the right replies, and would teach their one step to the hard ones.
        weights = [_right(pruned) / _right(group).sum() for (group, _), pruned in zip(right, kept, strict=True)]
        before = sum(len(rollout.tokens) for _, rollout in right)
        metrics = {"train/pruned_share": 1 - sum(group.lengths[0] for group in kept) / before} if kept else {}
        return Experience(len(step.prompts), groups, kept, samples_of(kept, weights), weights, metrics)


class _Pruner:
    """Tries each reply's passages from the last to the first, for all of a step's replies together."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.reader = ReplyReader(step.llm.encoder, step.sampling.stop_ids, lenient=False)

    def pruned(self, chosen: list[tuple[Prompt, Rollout]]) -> list[Group]:
        """A group of one for each."""
        texts = [self.reader.text_of(rollout) for _, rollout in chosen]
        groups = self._graded([(*each, text) for each, text in zip(chosen, texts, strict=True)])
        drafts = [
            _Draft(Passages.of(text, self.reader.encoder.marks), group, logprobs >= _SURE)
            for text, group, logprobs in zip(texts, groups, self._logprobs(groups), strict=True)
        ]
        for number in reversed(range(max((len(draft.passages.spans) for draft in drafts), default=0))):
            tried = [index for index, draft in enumerate(drafts) if number < len(draft.passages.spans)]
            for index, shorter in zip(tried, self._without(number, [drafts[index] for index in tried]), strict=True):
                drafts[index] = shorter or drafts[index]
        return [draft.group for draft in drafts]

    def _without(self, number: int, drafts: list[_Draft]) -> list[_Draft | None]:
        """Each draft less that passage, or None where it is needed."""
        groups = self._graded(
            [(each.group.prompt, each.group.rollouts[0], each.passages.without(number).text) for each in drafts]
        )
        logprobs = iter(self._logprobs([group for group in groups if _right(group).all()]))
        return [
            self._if_needless(number, draft, group, next(logprobs)) if _right(group).all() else None
            for draft, group in zip(drafts, groups, strict=True)
        ]

    def _if_needless(self, number: int, draft: _Draft, shorter: Group, logprobs: np.ndarray) -> _Draft | None:
        tokens = shorter.rollouts[0].tokens
        earlier = shared_prefix_length([tokens[:-1], draft.tokens])
        later = shared_prefix_length([tokens[earlier:][::-1], draft.tokens[::-1]])  # the stop token at least
        sure = logprobs >= _SURE
        sure[-later:] = draft.sure[-later:]
        # A change of wording or layout is no loss. Only the passage's own words and the answer are at stake.
        taken = " ".join([draft.passages.passage(number), *filter(None, draft.group.answers[0])])
        doubted = tokens[-later:-1][(sure & (logprobs < _DOUBTFUL))[-later:-1]]
        words = (self.reader.decode(token[None]).strip() for token in doubted)
        if any(any(map(str.isalnum, word)) and word in taken for word in words):
            return None
        return replace(draft, passages=draft.passages.without(number), group=shorter, sure=sure)

    def _graded(self, replies: list[tuple[Prompt, Rollout, str]]) -> list[Group]:
        """Each text, ended by its rollout's own stop token."""
        pairs = []
        for prompt, rollout, text in replies:
            tokens = np.concatenate([self.reader.encode(text), rollout.tokens[-1:]])
            pairs.append((prompt, Rollout(tokens, np.full(len(tokens), np.nan, np.float32), stopped=True)))
        return self.step.collector.graded(pairs, self.step.sampling)

    def _logprobs(self, groups: list[Group]) -> list[np.ndarray]:
        samples = [TrainingSample(None, group.prompt_tokens, group.rollouts[0]) for group in groups]
        return self.step.llm.reference_logprobs(samples, 1.0, self.step.settings.optim.micro_batch_tokens)


def _right(group: Group) -> np.ndarray:
    """[G] bool: the rollout stopped, and got every problem right."""
    return group.correct.all(1) & np.array([rollout.stopped for rollout in group.rollouts])
