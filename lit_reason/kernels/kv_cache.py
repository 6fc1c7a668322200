"""The keys and values of the rollouts being sampled, in blocks of a fixed number of tokens."""

import math
import mmap

import torch
from torch import Tensor
from transformers import PreTrainedConfig

BLOCK_SIZE = 64  # tokens


class KVCache:
    """For each layer, keys and values of shape [blocks, KV heads, block size, width], allocated once.

    Blocks count from 1. Block 0 pads the block tables, and takes what idle rows write.
    """

    def __init__(self, config: PreTrainedConfig, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        shapes = [(1 + blocks, heads, BLOCK_SIZE, width) for heads, width in _layer_shapes(config)]
        self.keys, self.values = ([_zeros(shape, dtype, device) for shape in shapes] for _ in range(2))
        self.blocks = blocks
        self.block_size = BLOCK_SIZE
        self.device = device

    @staticmethod
    def bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
        return 2 * dtype.itemsize * sum(heads * width for heads, width in _layer_shapes(config))

    @staticmethod
    def blocks_that_fit(config: PreTrainedConfig, dtype: torch.dtype, memory: float) -> int:
        return max(0, int(memory / (BLOCK_SIZE * KVCache.bytes_per_token(config, dtype))) - 1)

    def store(self, layer: int, blocks: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """`key` and `value` are [tokens, KV heads, width]."""
        for stored, new in ((self.keys[layer], key), (self.values[layer], value)):
            stored[blocks, :, offsets] = new.to(stored.dtype)

    def copy(self, source: int, target: int) -> None:
        for tensor in (*self.keys, *self.values):
            tensor[target] = tensor[source]


def _layer_shapes(config: PreTrainedConfig) -> list[tuple[int, int]]:
    """Each layer's KV heads and their width. A model that names no heads counts as having one, of its whole width."""
    text = config.get_text_config()
    shapes = []
    for index in range(text.num_hidden_layers):
        layer = text.per_layer_config[index] if getattr(text, "per_layer_config", None) else text
        heads = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        shapes.append((getattr(layer, "num_key_value_heads", None) or heads, width))
    return shapes


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A mask would not hide NaN. Mapped pages take memory only once they are written, and give it back when freed."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(shape).detach()
