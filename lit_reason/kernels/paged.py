"""Attention over the paged cache, in plain torch. `PagedAttention` is the reference that other back ends extend."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_reason.kernels.causal import Causal
from lit_reason.kernels.kv_cache import KVCache

_READ_TOGETHER = 8  # rows that get a shared block in one product


class PrefillAttention:
    """The `attend` of `count` tokens of one sequence, from `start` on. It stores them, and attends over all so far."""

    def __init__(self, cache: KVCache, block_table: Tensor, start: int, count: int) -> None:
        self.cache = cache
        self.block_table = block_table
        self.end = start + count
        self.positions = torch.arange(start, self.end, device=cache.device)
        self.blocks, self.offsets = block_table[self.positions // cache.block_size], self.positions % cache.block_size

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: Causal) -> Tensor:
        self.cache.store(layer, self.blocks, self.offsets, key[0].transpose(0, 1), value[0].transpose(0, 1))
        keys, values = (
            stored[layer][self.block_table].transpose(0, 1).flatten(1, 2)[None, :, : self.end]
            for stored in (self.cache.keys, self.cache.values)
        )
        return causal(query.to(keys.dtype), keys, values, scale)


class _Reads(NamedTuple):
    """Which blocks the reference reads, and for which places in the flattened block table."""

    front_places: Tensor  # [n, 1] for blocks 1 to n, which are read with no copy; past the end where one is not wanted
    own_blocks: Tensor  # the other blocks that one row reads
    own_places: Tensor  # [blocks, 1]
    shared_blocks: Tensor
    shared_places: Tensor  # [blocks, _READ_TOGETHER]


class PagedAttention:
    """The `attend` of one decode step. It stores each row's new key and value, and attends over that row's blocks."""

    def __init__(self, cache: KVCache, positions: Tensor, block_table: Tensor, *plan: Tensor) -> None:
        self.cache = cache
        self.positions = positions
        self.block_table = block_table
        self._plan = plan
        self.blocks = block_table.gather(1, positions[:, None] // cache.block_size)[:, 0]
        self.offsets = positions % cache.block_size

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: Causal) -> Tensor:
        self.cache.store(layer, self.blocks, self.offsets, key[:, :, 0], value[:, :, 0])
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        return self.attend(query.to(keys.dtype), keys, values, scale, causal)

    @staticmethod
    def plan(block_table: np.ndarray) -> list[np.ndarray]:
        """What the host works out from a block table, for the constructor. Here: the fields of `_Reads`."""
        places = np.argsort(block_table, axis=None, kind="stable")[(block_table == 0).sum() :]
        blocks = block_table.ravel()[places]
        first, end = (np.searchsorted(blocks, blocks, side) for side in ("left", "right"))
        alone = end - first == 1
        starts = np.flatnonzero(~alone & ((np.arange(len(blocks)) - first) % _READ_TOGETHER == 0))
        readers = np.minimum(starts[:, None] + np.arange(_READ_TOGETHER), end[starts, None] - 1)  # the last may repeat
        # A copy of a block costs about as much as reading it, so the front reaches as far as most blocks are wanted.
        gains = 2 * np.cumsum(alone) - blocks
        front = np.full(blocks[gains.argmax()] if gains.max() > 0 else 0, block_table.size)
        near, far = alone & (blocks <= len(front)), alone & (blocks > len(front))
        front[blocks[near] - 1] = places[near]
        return [front[:, None], blocks[far], places[far, None], blocks[starts], places[readers]]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: Causal) -> Tensor:
        """[rows, heads, 1, width], like the queries. Scores are float32: some models' reach thousands."""
        rows, columns = self.block_table.shape
        _, kv_heads, size, width = keys.shape
        with torch.autocast(query.device.type, enabled=False):
            # Query heads that share a KV head become rows of one product, so no key is repeated.
            grouped = (query.float() * scale).reshape(rows, kv_heads, -1, width).repeat_interleave(columns, 0)
            scores = self._by_block(grouped, keys, transposed=True).view(rows, columns, -1, size).transpose(1, 2)
            distances = self.positions[:, None, None, None] - torch.arange(columns * size, device=keys.device)
            weights = causal.softmax(scores.reshape(rows, -1, 1, columns * size), distances)
            weights = weights.reshape(rows, -1, columns, size).transpose(1, 2).reshape(len(grouped), kv_heads, -1, size)
            return self._by_block(weights, values).view(rows, columns, -1, 1, width).sum(1).to(query.dtype)

    def _by_block(self, left: Tensor, stored: Tensor, transposed: bool = False) -> Tensor:
        """For each place in the block table, its [KV heads, a, b] of `left` times its block."""
        if torch.compiler.is_compiling():  # the plain way, since a plan's changing shapes would each be compiled
            right = stored[self.block_table.flatten()].float()
            return left @ (right.mT if transposed else right)
        reads = _Reads(*self._plan)
        last = len(left) - 1
        result = left.new_zeros(len(left) + 1, *left.shape[1:3], stored.shape[2 if transposed else 3])
        for blocks, places in (
            (None, reads.front_places),
            (reads.own_blocks, reads.own_places),
            (reads.shared_blocks, reads.shared_places),
        ):
            if len(places):
                right = (stored[1 : 1 + len(places)] if blocks is None else stored.index_select(0, blocks)).float()
                chosen = left.index_select(0, places.flatten().clamp(max=last))
                chosen = chosen.unflatten(0, places.shape).transpose(1, 2).flatten(2, 3)
                product = (chosen @ (right.mT if transposed else right)).unflatten(2, (places.shape[1], -1))
                result.index_copy_(0, places.flatten(), product.transpose(1, 2).flatten(0, 1))
        return result[:-1]
