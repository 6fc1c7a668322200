"""Choosing on one half of the problems and judging on the other: the best of many is flattered by luck."""

from collections.abc import Collection

import numpy as np

from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores
from lit_reason.records import copy_key


def choosing_half(scores: Scores) -> set[str]:
    """Each set's first half, in the shuffled order that every N cuts into prompts, so that few prompts are split.

    Related problems go to one half, or the choice would be confirmed on the problems that made it.
    """
    order = np.lexsort((scores.position, scores.prompt))
    firsts = order[np.sort(np.unique(scores.cluster[order], return_index=True)[1])]
    clusters = set()
    for name in set(scores.set_name):
        members = firsts[scores.set_name[firsts] == name]
        clusters |= set(scores.cluster[members[: (len(members) + 1) // 2]])
    return {key for key, cluster in zip(_keys(scores), scores.cluster, strict=True) if cluster in clusters}


def among(scores: Scores, half: Collection[str]) -> np.ndarray:
    return np.array([key in half for key in _keys(scores)], dtype=bool)


def apart(blocks: np.ndarray, choosing: np.ndarray) -> np.ndarray:
    """The problems that had no say in the choice. One that shares a prompt across the divide has had one."""
    return ~np.isin(blocks, blocks[choosing])


def unseen(pairs: Pairs, half: Collection[str]) -> Pairs:
    return pairs[apart(pairs.blocks(), among(pairs.base, half))]


def _keys(scores: Scores) -> list[str]:
    return [copy_key(row.question, row.context) for row in scores.rows[:, 0]]
