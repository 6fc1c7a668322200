"""A reviser cuts rollouts after they were graded, and what is left of them is graded again."""

import functools
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from lit_reason.errors import require
from lit_reason.records import Group, Rollout
from lit_reason.rl.revisers import Reviser
from lit_reason.sampling.sampler import Sampling
from lit_reason.step.collector import Collector
from lit_reason.step.replies import ReplyReader


def revise(
    collector: Collector, groups: Sequence[Group], reviser: Reviser, budget: int, sampling: Sampling
) -> list[Group]:
    """Each group as the reviser leaves it, on every rank."""

    def changed(group: Group) -> Group | None:
        revised = reviser(group, budget, functools.partial(_cut, collector, group, reader))
        require(isinstance(revised, Group), f"{type(reviser).__name__} must give a Group: the same one, or a copy")
        return None if revised is group else revised  # which spares sending it to every rank again

    reader = ReplyReader(collector.encoder, sampling.stop_ids, lenient=False)
    with collector.stages("grade"):
        changes = collector.ranks.map(lambda share: list(map(changed, share)), groups)
    return [change or group for change, group in zip(changes, groups, strict=True)]


def _cut(collector: Collector, group: Group, reader: ReplyReader, limits: int | np.ndarray) -> Group:
    """A rollout within its limit keeps its grade, which a judge might not give twice."""
    limits = np.broadcast_to(limits, group.lengths.shape)
    require((limits >= 1).all(), f"a reviser cut rollouts at {limits.min()} tokens: leave each at least 1")
    members, replies = np.flatnonzero(group.lengths > limits), []
    if not members.size:
        return group
    for member in members:
        rollout = _cut_off(group.rollouts[member], int(limits[member]))
        replies.append(
            reader.read(rollout, group.prompt, group.prompt_tokens, collector.task_of(group.prompt.problems[0]))
        )
    return _with_members(group, members, next(collector.grade([replies], drafts=True)))


def _cut_off(rollout: Rollout, end: int) -> Rollout:
    """Nothing tells what an environment would have said of a part of an episode, so that fails."""
    episode = rollout.keeping(np.arange(len(rollout.tokens)) < end).episode
    return replace(rollout.within(end), episode=episode and replace(episode, grade=(0.0, False)))


def _with_members(group: Group, members: np.ndarray, new: Group) -> Group:
    """`new` holds the rollouts that take the places of `members`."""
    changes: dict[str, Any] = {}
    for name in {each.name for each in fields(Group)} - {"prompt", "prompt_tokens"}:
        old, given = getattr(group, name), dict(zip(members.tolist(), getattr(new, name), strict=True))
        values = [given.get(member, value) for member, value in enumerate(old)]
        changes[name] = tuple(values) if isinstance(old, tuple) else np.array(values)
    return replace(group, **changes)
