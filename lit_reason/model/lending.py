"""Micro-batches in a row that open with the same run, usually a group's prompt, compute it once between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_reason.records import MicroBatch


@dataclass(frozen=True)
class Opening:
    """All that a micro-batch needs of its first run."""

    hidden: Tensor  # [tokens, width], after the last layer
    keys: Sequence[Tensor]  # of each layer
    values: Sequence[Tensor]


def same_opening(batches: Sequence[MicroBatch]) -> Iterator[list[MicroBatch]]:
    """Cut the batches into stretches. In one of two or more, all have the same first run and something after it."""
    stretch: list[MicroBatch] = []
    for batch in batches:
        if stretch and not _open_alike(stretch[0], batch):
            yield stretch
            stretch = []
        stretch.append(batch)
    if stretch:
        yield stretch


def _open_alike(one: MicroBatch, other: MicroBatch) -> bool:
    both_go_on = len(one.run_lengths) > 1 and len(other.run_lengths) > 1
    return both_go_on and torch.equal(one.tokens[: one.run_lengths[0]], other.tokens[: other.run_lengths[0]])


def lend(opening: Opening, times: int) -> Iterator[Opening]:
    """The opening for each micro-batch, whose backward pass must come before the next is asked for.

    All but the last get a detached twin, where their gradients gather. The last gets the opening itself, so its
    backward pass takes the sum through the model, and reaches every weight once, as DDP requires.
    """
    tensors, layers = [opening.hidden, *opening.keys, *opening.values], len(opening.keys)
    twins = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    for _ in range(times - 1):
        yield Opening(twins[0], twins[1 : 1 + layers], twins[1 + layers :])
    for tensor, twin in zip(tensors, twins, strict=True):
        if twin.grad is not None:
            tensor.register_hook(twin.grad.add_)  # what a hook returns replaces the gradient
    yield opening
