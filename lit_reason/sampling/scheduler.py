"""Which rollouts run, and in which blocks of the KV cache. Nothing here touches a tensor."""

import hashlib
import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lit_reason.errors import require
from lit_reason.records import Rollout
from lit_reason.sampling.loops import ends_in_loop
from lit_reason.sampling.sampler import Request, Sampling


@dataclass(eq=False)
class Sequence:
    """A rollout being sampled. Its last token is not in the cache yet: it is the input of the next decode step."""

    request: Request
    index: int  # of its request
    rng: np.random.Generator  # gives one number for each token, so the rollout depends on no other
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    looped: bool = False
    block_table: list[int] = field(default_factory=list)

    @classmethod
    def group(cls, request: Request, index: int) -> list["Sequence"]:
        group = [cls(request, index, np.random.default_rng(seed)) for seed in request.seeds]
        for sequence, begun in zip(group, request.begun, strict=False):
            sequence.resume(begun)
        return group

    @property
    def length(self) -> int:
        return len(self.request.prompt_tokens) + len(self.tokens)

    @property
    def remaining(self) -> int:
        return 0 if self.stopped or self.looped else self.request.limit - len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.request.prompt_tokens[-1])

    def all_tokens(self) -> list[int]:
        return self.request.prompt_tokens.tolist() + self.tokens

    def resume(self, begun: Rollout) -> None:
        """Go on from what the same seed gave earlier, perhaps under another limit."""
        begun = begun.within(self.request.limit)
        self.tokens = begun.tokens.tolist()
        self.logprobs = begun.logprobs.tolist()
        self.stopped = begun.stopped
        self.looped = begun.unsampled > 0
        self.rng.random(len(self.tokens))

    def extend(self, tokens: list[int], logprobs: list[float], sampling: Sampling) -> None:
        """What comes after the first stop token, the end of a loop or the limit is thrown away."""
        prompt_length = len(self.request.prompt_tokens)
        for token, logprob in zip(tokens[: self.remaining], logprobs, strict=False):
            require(  # a draw from such logits gives the first token, which would pass for a wrong answer
                math.isfinite(logprob),
                "the model's logits are not finite: use another checkpoint, "
                "or set --trainer.precision=32 and --sampler.float16=false",
            )
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.stopped = token in sampling.stop_ids
            self.looped = sampling.ends_loops and ends_in_loop(self.tokens, prompt_length)
            if self.stopped or self.looped:
                break

    def rollout(self) -> Rollout:
        tokens, logprobs = np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32)
        unsampled = self.request.limit - len(tokens) if self.looped else 0
        return Rollout(tokens, logprobs, self.stopped, unsampled=unsampled)


class Prefill(NamedTuple):
    """What must be put into the cache before a sequence can be decoded."""

    sequence: Sequence
    cached: int  # its first tokens, which need not be computed
    copy: tuple[int, int] | None  # (source, target): a prompt's last block is written to, so each rollout gets a copy


class BlockManager:
    """Hands out blocks, and lets sequences whose prompts start alike share them.

    A block of a prompt is known by the hash of all the tokens up to its end, until it is put to another use. So is a
    block of an episode's reply, and an episode's blocks are kept for its next turn while there are others to take.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.ref_counts = Counter[int]()
        self.free = dict.fromkeys(range(blocks, 0, -1))  # a stack, so that a CPU touches no more memory than it needs
        self.kept: dict[int, None] = {}  # unused too, the oldest first
        self._blocks = blocks
        self._most_in_use = 0
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.kept)

    def allocate(self, sequence: Sequence, steps: int, spare: int) -> Prefill | None:
        """Give a waiting sequence its blocks, with room for `steps` more tokens, if `spare` are then still free."""
        prompt = sequence.request.prompt_tokens[:-1]
        hashes = self._hashes(prompt)
        known = [self._hash_to_block[each] for each in itertools.takewhile(self._hash_to_block.__contains__, hashes)]
        shared = known[: len(prompt) // self.block_size]  # the full ones
        in_use = sum(self.ref_counts[block] > 0 for block in shared)
        if self._needed(sequence, steps) - in_use + spare > self.available:
            return None
        for block in shared:
            self.free.pop(block, None)
            self.kept.pop(block, None)
        self.ref_counts.update(shared)
        table = sequence.block_table = shared.copy()
        self.grow(sequence, steps)
        self._register(hashes, table)
        copy = (known[-1], table[len(shared)]) if len(known) > len(shared) else None
        return Prefill(sequence, min(len(known) * self.block_size, len(prompt)), copy)

    def grow(self, sequence: Sequence, steps: int) -> bool:
        """Make room for `steps` more tokens. False if there is none."""
        missing = self._needed(sequence, steps) - len(sequence.block_table)
        if missing > self.available:
            return False
        sequence.block_table += [self._take_free_block() for _ in range(missing)]
        return True

    def deallocate(self, sequence: Sequence) -> None:
        self.ref_counts.subtract(sequence.block_table)
        unused = [block for block in sequence.block_table if not self.ref_counts[block]]
        if sequence.request.episode is None:
            self.free.update(dict.fromkeys(unused))
        else:
            cached = np.array(sequence.all_tokens()[:-1])
            self._register(self._hashes(cached)[: len(cached) // self.block_size], sequence.block_table)
            self.kept.update(dict.fromkeys(reversed(unused)))  # a block is of no use without those before it
        sequence.block_table = []

    def _register(self, hashes: list[bytes], block_table: list[int]) -> None:
        for each, block in zip(hashes, block_table, strict=False):
            self._forget(block)  # a reply may have filled what was the last block of its prompt
            self._hash_to_block[each] = block
            self._block_to_hash[block] = each

    def _forget(self, block: int) -> None:
        stale = self._block_to_hash.pop(block, b"")
        if self._hash_to_block.get(stale) == block:  # else a newer copy has taken the hash over
            del self._hash_to_block[stale]

    def _take_free_block(self) -> int:
        self._most_in_use = max(self._most_in_use, self._blocks - self.available)
        # No episode says when it has ended. Without a bound, old ones would come to fill a CPU's memory.
        if self.free and len(self.kept) <= 2 * self._most_in_use:
            block, _ = self.free.popitem()
        else:
            block = next(iter(self.kept))
            del self.kept[block]
        self._forget(block)
        self.ref_counts[block] = 1
        return block

    def _hashes(self, tokens: np.ndarray) -> list[bytes]:
        so_far = hashlib.sha256()
        hashes = []
        for start in range(0, len(tokens), self.block_size):
            so_far.update(tokens[start : start + self.block_size].astype(np.int64).tobytes())
            hashes.append(so_far.digest())
        return hashes

    def _needed(self, sequence: Sequence, steps: int) -> int:
        return math.ceil((sequence.length - 1 + min(steps, sequence.remaining)) / self.block_size)


class Scheduler:
    """First come, first served. When the cache is full, the newest rollout is preempted."""

    def __init__(self, blocks: BlockManager, max_rollouts: int) -> None:
        self.blocks = blocks
        self.max_rollouts = max_rollouts
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @property
    def unfinished(self) -> int:
        return len(self.waiting) + len(self.running)

    def schedule(self, steps: int) -> list[Prefill]:
        """Give every running sequence room for `steps` tokens, and admit what then fits.

        The prefills must be done in their order, since a later one may share an earlier one's blocks.
        """
        while not all(self.blocks.grow(sequence, steps) for sequence in self.running):
            self.preempt(self.running.pop())
        prefills = []
        while self.waiting and len(self.running) < self.max_rollouts:
            # With no spare block for each running sequence, a new one would be preempted almost at once.
            if not (prefill := self.blocks.allocate(self.waiting[0], steps, spare=len(self.running))):
                break
            self.running.append(self.waiting.popleft())
            prefills.append(prefill)
        return prefills

    def preempt(self, sequence: Sequence) -> None:
        """It gives up its blocks and keeps its tokens, from which a prefill later makes the blocks again."""
        self.blocks.deallocate(sequence)
        self.waiting.appendleft(sequence)

    def retire(self) -> list[Sequence]:
        finished = [sequence for sequence in self.running if not sequence.remaining]
        self.running = [sequence for sequence in self.running if sequence.remaining]
        for sequence in finished:
            self.blocks.deallocate(sequence)
        return finished
