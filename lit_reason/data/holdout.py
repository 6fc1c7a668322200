"""Which problems are kept out of training, to validate on."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lit_reason.data.clusters import digest_of
from lit_reason.records import Problem

HOLDOUT = "holdout"
HoldoutRule = Literal["cluster", "content", "position"]
_SHARE, _MOST, _FEWEST_TO_SPLIT = 0.1, 256, 10


def rank_of(question: str, context: str = "") -> float:
    """A number from 0 to 1 that depends on the problem alone, and is the same for its copies."""
    return int(digest_of(question, context)[:12], 16) / 2**48


def cluster_rank(problem: Problem) -> float:
    """The same for related problems. A problem that is related to no other has its own rank."""
    return int(problem.cluster, 16) / 2**48 if problem.cluster else rank_of(problem.question, problem.context)


@dataclass
class Holdout:
    """The rule, and what it has chosen so far. A checkpoint stores this, so that a run keeps its own split.

    By cluster, related problems are held out together. A cluster's rank may change when the file does, so `drawn`
    remembers the ranks of the problems. The other rules are those of earlier releases. By content, a problem is held
    out if its rank is at most its source's cutoff. By position, problems are drawn by their places in the file.
    """

    by: HoldoutRule = "content"
    cutoffs: dict[str, float] = field(default_factory=dict)  # of the sources that have been split
    drawn: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, sources: Iterable[str], held: Sequence[Problem]) -> "Holdout":
        """For a split that was made elsewhere: it validates on the first of `held`, and draws no others."""
        return cls("cluster", dict.fromkeys(sources, _SHARE), [rank_of(p.question, p.context) for p in held[:_MOST]])

    def split(self, sets: dict[str, list[Problem]]) -> tuple[dict[str, list[Problem]], dict[str, list[Problem]]]:
        """Each source's problems to train on, and those that are held out. Related ones leave training with them."""
        distinct = {name: {self._rank(problem): problem for problem in own} for name, own in sets.items()}
        if self.by == "position" and not any(rank in own for own in distinct.values() for rank in self.drawn):
            self.drawn = [rank for own in distinct.values() for rank in _by_position(list(own))]
        if self.by == "cluster":
            self._draw_clusters(distinct)
        held = {name: [own[rank] for rank in self._choose(name, own)] for name, own in distinct.items()}
        side = cluster_rank if self.by == "cluster" else self._rank
        excluded = {side(problem) for own in held.values() for problem in own}
        return {name: [problem for problem in own if side(problem) not in excluded] for name, own in sets.items()}, held

    def _rank(self, problem: Problem) -> float:
        if self.by == "content" and problem.filed_context is not None:
            return rank_of(problem.question, problem.filed_context)
        return rank_of(problem.question, "" if self.by == "position" else problem.context)

    def _draw_clusters(self, distinct: dict[str, dict[float, Problem]]) -> None:
        """Only from new sources. One that holds problems that were drawn before has been renamed."""
        new = [name for name, own in distinct.items() if name not in self.cutoffs and own.keys().isdisjoint(self.drawn)]
        for name in new:
            self.cutoffs[name] = _SHARE if len(distinct[name]) >= _FEWEST_TO_SPLIT else -1.0
            self.drawn = list(dict.fromkeys(self.drawn + _by_cluster(distinct[name])))

    def _choose(self, name: str, distinct: dict[float, Problem]) -> list[float]:
        if self.by != "content":
            return [rank for rank in self.drawn if rank in distinct]
        ranks = sorted(distinct)
        cutoff = self.cutoffs.get(name, max(_SHARE, ranks[0]) if len(ranks) >= _FEWEST_TO_SPLIT else -1.0)
        chosen = [rank for rank in ranks[:_MOST] if rank <= cutoff]
        # A cutoff only ever falls, so a problem that was trained on never comes to be held out.
        self.cutoffs[name] = chosen[-1] if len(chosen) == _MOST else cutoff
        return chosen


def _by_cluster(distinct: dict[float, Problem]) -> list[float]:
    """The problems of a tenth of the clusters, one from each in turn."""
    members: dict[float, list[float]] = defaultdict(list)
    for rank in sorted(distinct):
        members[cluster_rank(distinct[rank])].append(rank)
    # Holding out a cluster with most of the problems would leave little to train on.
    clusters = sorted(cluster for cluster, own in members.items() if 2 * len(own) <= len(distinct))
    if len(distinct) < _FEWEST_TO_SPLIT or not clusters:
        return []
    chosen = [members[cluster] for cluster in clusters[:_MOST] if cluster <= max(_SHARE, clusters[0])]
    return [rank for turn in itertools.zip_longest(*chosen) for rank in turn if rank is not None][:_MOST]


def _by_position(ranks: Sequence[float]) -> list[float]:
    return random.Random(0).sample(ranks, min(len(ranks) // _FEWEST_TO_SPLIT, _MOST))
