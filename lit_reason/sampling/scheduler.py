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
from lit_reason.sampling.sampler import Request


@dataclass(eq=False)
class Sequence:
    """A rollout being sampled. Its last token is not in the cache yet: it is the input of the next decode step."""

    request: Request
    index: int  # of its request
    rng: np.random.Generator  # gives one number for each token, so the rollout depends on no other
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    block_table: list[int] = field(default_factory=list)

    @classmethod
    def group(cls, request: Request, index: int) -> list["Sequence"]:
        return [cls(request, index, np.random.default_rng(seed)) for seed in request.seeds]

    @property
    def length(self) -> int:
        return len(self.request.prompt_tokens) + len(self.tokens)

    @property
    def remaining(self) -> int:
        return 0 if self.stopped else self.request.limit - len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.request.prompt_tokens[-1])

    def all_tokens(self) -> list[int]:
        return self.request.prompt_tokens.tolist() + self.tokens

    def extend(self, tokens: list[int], logprobs: list[float], stop_ids: frozenset[int]) -> None:
        """What comes after the first stop token, or after the limit, is thrown away."""
        for token, logprob in zip(tokens[: self.remaining], logprobs, strict=False):
            require(  # a draw from such logits gives the first token, which would pass for a wrong answer
                math.isfinite(logprob),
                "the model's logits are not finite: use another checkpoint, or set --trainer.precision=32",
            )
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token in stop_ids:
                self.stopped = True
                break

    def rollout(self) -> Rollout:
        return Rollout(np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32), self.stopped)


class Prefill(NamedTuple):
    """What must be put into the cache before a sequence can be decoded."""

    sequence: Sequence
    cached: int  # its first tokens, which need not be computed
    copy: tuple[int, int] | None  # (source, target): a prompt's last block is written to, so each rollout gets a copy


class BlockManager:
    """Hands out blocks, and lets sequences whose prompts start alike share them.

    A block of a prompt is known by the hash of all the tokens up to its end, until it is put to another use.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.ref_counts = Counter[int]()
        self.free = dict.fromkeys(range(blocks, 0, -1))  # a stack, so that a CPU touches no more memory than it needs
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    def allocate(self, sequence: Sequence, steps: int, spare: int) -> Prefill | None:
        """Give a waiting sequence its blocks, with room for `steps` more tokens, if `spare` are then still free."""
        prompt = sequence.request.prompt_tokens[:-1]
        hashes = self._hashes(prompt)
        known = [self._hash_to_block[each] for each in itertools.takewhile(self._hash_to_block.__contains__, hashes)]
        shared = known[: len(prompt) // self.block_size]  # the full ones
        in_use = sum(block not in self.free for block in shared)
        if self._needed(sequence, steps) - in_use + spare > len(self.free):
            return None
        for block in shared:
            self.free.pop(block, None)
        self.ref_counts.update(shared)
        table = sequence.block_table = shared.copy()
        self.grow(sequence, steps)
        for each, block in zip(hashes, table, strict=False):
            self._hash_to_block[each], self._block_to_hash[block] = block, each
        copy = (known[-1], table[len(shared)]) if len(known) > len(shared) else None
        return Prefill(sequence, min(len(known) * self.block_size, len(prompt)), copy)

    def grow(self, sequence: Sequence, steps: int) -> bool:
        """Make room for `steps` more tokens. False if there is none."""
        missing = self._needed(sequence, steps) - len(sequence.block_table)
        if missing > len(self.free):
            return False
        sequence.block_table += [self._take_free_block() for _ in range(missing)]
        return True

    def deallocate(self, sequence: Sequence) -> None:
        self.ref_counts.subtract(sequence.block_table)
        self.free.update((block, None) for block in sequence.block_table if not self.ref_counts[block])
        sequence.block_table = []

    def _take_free_block(self) -> int:
        block, _ = self.free.popitem()
        stale = self._block_to_hash.pop(block, b"")
        if self._hash_to_block.get(stale) == block:  # else a newer copy has taken the hash over
            del self._hash_to_block[stale]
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
