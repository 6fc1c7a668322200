"""How long a run's prompts and replies can be, for a sampler that must size its engine."""

import heapq
import json
from collections.abc import Sequence

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.records import Problem
from lit_reason.step.collector import Collector

_PACKING = 256  # tokens, ample for what packing adds for each problem


def longest_prompt(collector: Collector, data: ProblemDataModule) -> int | None:
    """At least its tokens, and found without tokenising every problem. None where there are no problems to read."""

    def size(problems: Sequence[Problem]) -> int:
        """A token has at least one byte."""
        chat = collector.chat(problems)
        return len(json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str).encode(errors="replace"))

    def bound(problems: Sequence[Problem], count: int) -> int:
        longest = heapq.nlargest(count, problems, key=lambda problem: size([problem]))
        with_template = len(collector.encoder.encode(collector.chat(longest[:1])))
        return sum(size([problem]) for problem in longest) + with_template + _PACKING * count

    if collector.has_episodes:  # nothing bounds what a tool says
        return None
    sets = [(problems, data.problems_per_prompt) for problems in data.train_sets.values()]
    sets += [(problems, data.protocol.problems_per_prompt) for problems in data.eval_sets.values()]
    return max((bound(problems, count) for problems, count in sets if problems), default=None)
