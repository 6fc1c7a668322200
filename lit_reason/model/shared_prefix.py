"""Micro-batches in a row that start with the same sequence, usually a group's prompt, compute it once between them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lit_reason.records import MicroBatch


@dataclass(frozen=True)
class SharedPrefix:
    """All that a micro-batch needs of its first sequence."""

    hidden: Tensor  # [tokens, width], after the last layer
    keys: Sequence[Tensor]  # of each layer
    values: Sequence[Tensor]


def by_prefix(batches: Sequence[MicroBatch]) -> Iterator[list[MicroBatch]]:
    """Runs of batches that have the same first sequence and something after it. Any other batch goes alone."""

    def prefix(batch: MicroBatch) -> object:
        return batch.tokens[: batch.sequence_lengths[0]].tolist() if len(batch.sequence_lengths) > 1 else object()

    return (list(alike) for _, alike in itertools.groupby(batches, prefix))


def share(prefix: SharedPrefix, times: int) -> Iterator[SharedPrefix]:
    """The prefix for each micro-batch, whose backward pass must come before the next is asked for.

    All but the last get a detached copy, where their gradients gather. The last gets the prefix itself, so its
    backward pass takes the sum through the model, and reaches every weight once, as DDP requires.
    """
    tensors = [prefix.hidden, *prefix.keys, *prefix.values]
    layers = len(prefix.keys)
    copies = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    yield from [SharedPrefix(copies[0], copies[1 : 1 + layers], copies[1 + layers :])] * (times - 1)
    for tensor, copy in zip(tensors, copies, strict=True):
        if copy.grad is not None:
            tensor.register_hook(copy.grad.add_)  # what a hook returns replaces the gradient
    yield prefix
