"""Count the decode steps of training with and without --rollout.lag, through the real scheduler and with no model.

    python -m scripts.simulate_tail TRACES.jsonl --cache-tokens 2300000 500000

Each row has a `problem` and a `response`. A prompt is one of the problems, and each of its rollouts is as long as one
of that problem's responses. Both runs get the same lengths.
"""

import argparse
import functools
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from lit_reason.kernels.devices import BURST, MAX_ROLLOUTS
from lit_reason.kernels.kv_cache import BLOCK_SIZE
from lit_reason.ranks import Ranks
from lit_reason.records import Rollout
from lit_reason.sampling.engine import Engine
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.sampling.scheduler import BlockManager, Scheduler
from lit_reason.step.head_start import HeadStart

SAMPLING = Sampling(1.0, 1.0, frozenset())
PROMPTS, GROUP_SIZE = 24, 8  # as in the recipe `brevity`
_PROMPT_TOKENS = 128
_LIMIT = 32_768


class CountingEngine(Engine):
    """A rollout's seed is its length."""

    def __init__(self, cache_tokens: int, counts: Counter[str]) -> None:
        self.scheduler = Scheduler(BlockManager(cache_tokens // BLOCK_SIZE, BLOCK_SIZE), MAX_ROLLOUTS["cuda"])
        self.longest = cache_tokens
        self.groups = {}
        self._indices = itertools.count()
        self.counts = counts

    def step(self) -> list[tuple[int, list[Rollout]]]:
        steps = BURST["cuda"]
        for prefill in self.scheduler.schedule(steps):
            self.counts["prefilled"] += prefill.sequence.length - 1 - prefill.cached
        for sequence in self.scheduler.running:
            length = sequence.request.seeds[self.groups[sequence.index].index(sequence)]
            new = min(steps, length - len(sequence.tokens))
            sequence.tokens += [0] * new
            sequence.logprobs += [0.0] * new
            sequence.stopped = len(sequence.tokens) == length
        self.counts.update(steps=steps, rows=steps * len(self.scheduler.running))
        self.scheduler.retire()
        return []


class CountingSampler(Sampler):
    def __init__(self, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self.counts = Counter[str]()

    @contextmanager
    def serving(self, policy: Any) -> Iterator[None]:
        yield

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        return CountingEngine(self.cache_tokens, self.counts).sample(requests, progress)


def draw_steps(traces: Path, tokenizer_name: str, steps: int, seed: int) -> list[list[Request]]:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    by_problem = defaultdict(list)
    with traces.open() as file:
        for row in map(json.loads, file):
            by_problem[row["problem"]].append(min(len(tokenizer.encode(row["response"], verbose=False)), _LIMIT))
    problems = list(by_problem.values())
    rng = np.random.default_rng(seed)

    def request() -> Request:
        lengths = rng.choice(problems[rng.integers(len(problems))], GROUP_SIZE)
        return Request(rng.integers(50_000, size=_PROMPT_TOKENS), tuple(lengths.tolist()), _LIMIT)

    return [[request() for _ in range(PROMPTS)] for _ in range(steps)]


def count(steps: list[list[Request]], cache_tokens: int, lag: bool) -> Counter[str]:
    sampler = CountingSampler(cache_tokens)
    collector: Any = SimpleNamespace(sampler=sampler, ranks=Ranks())
    head_start = HeadStart(collector, ExitStack)

    def upcoming(step: int, _: int) -> list[Request]:
        return steps[step + 1] if lag and step + 1 < len(steps) else []

    for step, requests in enumerate(steps):
        with head_start.serving(step, functools.partial(upcoming, step)):
            groups = head_start.sample(requests, SAMPLING, lambda _: None)
        lengths = [tuple(len(rollout.tokens) for rollout in group) for group in groups]
        assert lengths == [request.seeds for request in requests], "a step must get all of its own rollouts, whole"
    return sampler.counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--cache-tokens", type=int, nargs="+", required=True, help="sizes of the KV cache")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    steps = draw_steps(flags.traces, flags.tokenizer, flags.steps, flags.seed)
    lengths = [length for requests in steps for request in requests for length in request.seeds]
    print(f"{sum(lengths):,} tokens. A rollout has {np.mean(lengths):,.0f} on average, and at most {max(lengths):,}.\n")
    print("| KV cache, tokens | Lag | Decode steps | Of those with no lag | Rows in a step | Prefilled tokens |")
    print("|---|---|---|---|---|---|")
    for cache_tokens in flags.cache_tokens:
        both = [count(steps, cache_tokens, lag) for lag in (False, True)]
        for lag, counts in enumerate(both):
            share, rows = counts["steps"] / both[0]["steps"], counts["rows"] / counts["steps"]
            cells = f"{counts['steps']:,} | {share:.0%} | {rows:.0f} | {counts['prefilled']:,}"
            print(f"| {cache_tokens:,} | {lag} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
