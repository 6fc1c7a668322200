"""A decode step's layers, each in one call."""

import ctypes
from collections.abc import Sequence
from ctypes import addressof, byref, c_long, c_void_p
from typing import NamedTuple, Protocol

from torch import Tensor

from lit_reason.kernels.library import address, addresses, empty, kernel
from lit_reason.kernels.linear import Linears


class _Decoding(ctypes.Structure):
    _fields_ = (
        *((name, c_long) for name in ("rollouts", "kv_heads", "width", "prompt_room", "own_room")),
        *((name, c_void_p) for name in ("slots", "prompt_lengths", "lengths")),
    )


class Store(Protocol):
    keys: list[Tensor]  # of each layer: [slots, KV heads, room, width]
    values: list[Tensor]


class DecoderLayer(NamedTuple):
    depth: int  # how many layers come before it
    parts: Sequence[Linears]  # into attention, out of it, into the MLP and out of it
    norms: Sequence[Tensor]  # before attention and before the MLP; then the queries' and the keys', if it has them
    epsilon: float
    scale: float  # of attention's scores


class DecodeStep:
    """For one new token of each rollout, which it stores. It reads only the places that are in use.

    Rollouts fill the first slots of `own`, and have `lengths` tokens there.
    """

    def __init__(self, prompts: Store, own: Store, slots: Tensor, prompt_lengths: Tensor, lengths: Tensor) -> None:
        self._stores = (prompts.keys, prompts.values, own.keys, own.values)
        self._numbers = [numbers.long().contiguous() for numbers in (slots, prompt_lengths, lengths)]
        prompt_slots, heads, prompt_room, width = prompts.keys[0].shape
        own_slots, _, own_room, _ = own.keys[0].shape
        assert len(lengths) <= own_slots and slots.max() < prompt_slots
        assert prompt_lengths.max() <= prompt_room and lengths.max() < own_room
        self._step = _Decoding(len(lengths), heads, width, prompt_room, own_room, *map(Tensor.data_ptr, self._numbers))

    def through(self, layer: DecoderLayer, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """From [rollouts, 1, width] hidden states to the next layer's."""
        assert cos.shape == (*hidden.shape[:2], self._step.width) == (self._step.rollouts, 1, sin.shape[2])
        parts = (c_void_p * 4)(*(addressof(part.described()) for part in layer.parts))
        norms, output = (c_void_p * 4)(*map(address, layer.norms)), empty(*hidden.shape)
        kernel("decode_layer", "pppffppppp")(
            *(byref(self._step), parts, norms, layer.epsilon, layer.scale),
            *(addresses([store[layer.depth] for store in self._stores]), *map(address, (cos, sin, hidden, output))),
        )
        return output
