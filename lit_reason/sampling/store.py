"""The keys and values of the rollouts being sampled. A prompt's are stored once, and read once, for its whole group."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lit_reason.model.attention import causal_attention

_OPENED_AT_ONCE = 32


class Seating(NamedTuple):
    """Which of S prompts each of n rows answers, as which of its G members."""

    slot: Tensor  # [n]
    member: Tensor  # [n]
    prompt_length: Tensor  # [n] tokens of its prompt that are in the store
    occupant: Tensor  # [S, G] the row in each seat; any row for an empty one


class Shelf:
    """For each layer, keys and values of shape [slots, KV heads, capacity, width], allocated once.

    Keys are float32 whatever the model's type: some models' scores reach thousands, which bf16 would round.
    """

    def __init__(self, config: PreTrainedConfig, slots: int, capacity: int, dtype: torch.dtype, device: torch.device):
        shape = (slots, config.num_key_value_heads, capacity, _head_width(config))
        self.keys = [torch.empty(shape, device=device, dtype=torch.float32) for _ in range(config.num_hidden_layers)]
        self.values = [torch.empty(shape, device=device, dtype=dtype) for _ in range(config.num_hidden_layers)]
        self.slots, self.capacity = slots, capacity
        self._opened = [0] * slots  # how many places of each slot have been zeroed

    @staticmethod
    def bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
        return config.num_hidden_layers * config.num_key_value_heads * _head_width(config) * (4 + dtype.itemsize)

    def open(self, slots: int, length: int) -> None:
        """Zero places before their first use: a mask does not hide NaN. A CPU commits no memory for the rest."""
        end = math.ceil(length / _OPENED_AT_ONCE) * _OPENED_AT_ONCE
        first = 0
        for start, alike in itertools.groupby(self._opened[:slots]):
            last = first + len(list(alike))
            if start < end:
                for tensor in (*self.keys, *self.values):
                    tensor[first:last, :, start:end] = 0
                self._opened[first:last] = [end] * (last - first)
            first = last

    def copy(self, source: int, target: int, length: int) -> None:
        for tensor in (*self.keys, *self.values):
            tensor[target, :, :length] = tensor[source, :, :length]


def _head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def attend_prefill(
    prompts: Shelf, slot: int, start: int, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Store one prompt's tokens from `start` on, and attend over all of it so far."""
    end = start + query.shape[2]
    keys, values = (shelf[layer][slot : slot + 1, :, :end] for shelf in (prompts.keys, prompts.values))
    keys[:, :, start:], values[:, :, start:] = key, value
    return causal_attention(query.to(values.dtype), keys.to(values.dtype), values, scale)


class DecodeAttention:
    """Attention for one new token in each row, over the first `widths` places of its prompt and of its own tokens."""

    def __init__(self, prompts: Shelf, own: Shelf, seating: Seating, lengths: Tensor, widths: tuple[int, int]) -> None:
        self.prompts, self.own, self.seating, self.lengths, self.widths = prompts, own, seating, lengths, widths
        self.rows = torch.arange(len(lengths), device=lengths.device)
        places = [torch.arange(width, device=lengths.device) for width in widths]
        unseen = torch.cat([places[0] >= seating.prompt_length[:, None], places[1] > lengths[:, None]], 1)
        self.mask = torch.where(unseen, -torch.inf, 0.0)[:, None, None]
        # Between [rows, heads] and [slots, heads, members], each flattened: whole lines are copied, not elements.
        heads, members = prompts.keys[0].shape[1], seating.occupant.shape[1]
        head = torch.arange(heads, device=lengths.device)
        self.to_seats = (seating.occupant[:, None] * heads + head[:, None]).flatten()
        self.to_rows = ((seating.slot[:, None] * heads + head) * members + seating.member[:, None]).flatten()

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        rows, (prompt_width, own_width) = len(query), self.widths
        keys, values = self.own.keys[layer], self.own.values[layer]
        keys[self.rows, :, self.lengths] = key[:, :, 0].float()
        values[self.rows, :, self.lengths] = value[:, :, 0].to(values.dtype)
        with torch.autocast(query.device.type, enabled=False):
            # Query heads that share a KV head become rows of one product, so nothing is repeated.
            grouped = query.reshape(rows, key.shape[1], -1, key.shape[3]).float() * scale
            prompt_scores = self._by_prompt(grouped, self.prompts.keys[layer][:, :, :prompt_width].mT)
            scores = torch.cat([prompt_scores, grouped @ keys[:rows, :, :own_width].mT], 3)
            weights = scores.add_(self.mask).softmax(3).to(values.dtype)
            output = self._by_prompt(weights[..., :prompt_width], self.prompts.values[layer][:, :, :prompt_width])
            output += weights[..., prompt_width:] @ values[:rows, :, :own_width]
        return output.view(query.shape)

    def _by_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """Each row of [n, heads, a, b] times its own prompt's [heads, b, c], in one product for each prompt."""
        slots, members = self.seating.occupant.shape
        heads, height, _ = left.shape[1:]
        by_seat = left.flatten(0, 1).index_select(0, self.to_seats).view(slots, heads, members * height, -1)
        product = (by_seat @ right[:slots]).view(slots * heads * members, height, -1)
        return product.index_select(0, self.to_rows).unflatten(0, (-1, heads))
