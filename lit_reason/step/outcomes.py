"""The metrics of a step's groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_reason.records import Group, accuracy


def outcome_metrics(sampled: Sequence[Group], kept: Sequence[Group], by_source: bool) -> dict[str, float]:
    """Over every sampled group, so that dynamic sampling does not skew them."""
    metrics = _outcomes(sampled) | {"groups_kept": len(kept)}
    for source in dict.fromkeys(group.prompt.problems[0].source for group in sampled if by_source):
        own = _outcomes([group for group in sampled if group.prompt.problems[0].source == source])
        metrics |= {f"{source}/{name}": value for name, value in own.items()}
    return {f"train/{name}": value for name, value in metrics.items()}


def reward_metrics(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, float]:
    """The mean of each term over the kept rollouts that were scored, and the sum of those means."""
    values = {name: np.concatenate([terms[name] for terms in parts]) for name in (parts[0] if parts else ())}
    metrics = {f"reward/{name}": float(np.nanmean(each)) for name, each in values.items() if not np.isnan(each).all()}
    return metrics | {"train/reward": sum(metrics.values())} if metrics else {}


def _outcomes(groups: Sequence[Group]) -> dict[str, Any]:
    tokens = sum(group.lengths.sum() for group in groups)
    metrics = {"completion_tokens": tokens, "groups_sampled": len(groups)}
    if not groups:
        return metrics
    scores = np.concatenate([group.scores[group.scored] for group in groups])
    metrics |= {"accuracy": accuracy(groups), "score": scores.mean()} if scores.size else {}
    if counts := [each.episode.counts for group in groups for each in group.rollouts if each.episode]:
        metrics |= {name: np.mean([each[name] for each in counts]) for name in counts[0]}
    return metrics | {
        "unscored": sum((~group.scored).sum() for group in groups),
        "tokens_per_problem": tokens / sum(group.correct.size for group in groups),
        "truncated": np.mean([not rollout.stopped for group in groups for rollout in group.rollouts]),
        "well_formed": np.mean([group.well_formed for group in groups]),
        "outside_segments": sum(group.outside_tokens.sum() for group in groups) / max(tokens, 1),
    }
