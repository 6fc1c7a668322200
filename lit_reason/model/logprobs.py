"""Log-probs and entropy from hidden states, one tile of the [tokens x vocabulary] logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_reason.kernels.linear import multiply

# (tokens, vocabulary). A CPU wants a tile that stays in its cache, and an accelerator wants few launches.
_CPU_TILE = (512, 1024)
_ACCELERATOR_TILE = (2048, 32768)


@dataclass(frozen=True)
class LogitShape:
    """What follows the head's matrix: logits = cap * tanh(scale * x / cap) / temperature."""

    dtype: torch.dtype  # of the matrix products; all else is float32
    temperature: float = 1.0
    scale: float = 1.0
    cap: float | None = None
    fused: bool = False  # the products go to our CPU kernel, which reads a head of 16 bits as it is

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, room: Tensor) -> tuple[Tensor, Tensor | None]:
        """A tile's logits, made in `room`, and the slope of the cap where there is one."""
        logits = room[: len(hidden) * len(weight)].view(len(hidden), len(weight))
        if self.fused:
            multiply(logits, hidden, weight.T)
            logits = logits if bias is None else logits.add_(bias)
        elif self.dtype == torch.float32 and bias is None:
            torch.mm(hidden, weight.T, out=logits)
        else:
            logits.copy_(torch.nn.functional.linear(hidden, weight, None if bias is None else bias.to(self.dtype)))
        if self.cap is None:
            return (logits if self.gain == 1 else logits.mul_(self.gain)), None
        squashed = logits.mul_(self.scale / self.cap).tanh_()
        return squashed * (self.cap / self.temperature), 1 - squashed**2

    @property
    def gain(self) -> float:
        return self.scale / self.temperature


def token_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: LogitShape, in_place: bool = False
) -> tuple[Tensor, Tensor]:
    """[C] log-probs of the targets and [C] entropies, from [C, width] hidden states. Entropy has no gradient.

    `in_place` adds the weight's gradient straight into `weight.grad`, which saves a tensor of its size. Autograd does
    not see that, so it suits only a tied head: the embedding's gradient comes later, and sets off DDP's hook.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _TokenLogprobs.apply(hidden, weight, bias, targets, shape, torch.is_grad_enabled(), in_place)


def _slices(total: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, total, size))


def _tile_size(tensor: Tensor) -> tuple[int, int]:
    return _CPU_TILE if tensor.is_cpu else _ACCELERATOR_TILE


def _tile_room(hidden: Tensor, weight: Tensor) -> Tensor:
    """Float32 memory that every tile uses in turn. On a CPU each new tile would grow the heap, and fault its pages."""
    tokens, words = _tile_size(hidden)
    return hidden.new_empty(min(tokens, len(hidden)) * min(words, len(weight)), dtype=torch.float32)


def _weight_tiles(weight: Tensor, shape: LogitShape) -> Iterator[tuple[slice, Tensor]]:
    """The head's rows in the type of the products. A tile that had to be cast overwrites the one before."""
    height = _tile_size(weight)[1]
    cast = None if shape.fused or weight.dtype == shape.dtype else torch.empty_like(weight[:height], dtype=shape.dtype)
    for words in _slices(len(weight), height):
        tile = weight[words]
        yield words, tile if cast is None else cast[: len(tile)].copy_(tile)


def _add_product(total: Tensor, left: Tensor, right: Tensor, shape: LogitShape) -> None:
    """The product is in the shape's type, and the sum in float32."""
    if shape.fused:
        multiply(total, left, right, add=True)
    elif right.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left.to(right.dtype) @ right


def _find_targets(targets: Tensor, words: slice, width: int) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: a target's column in this tile, and whether it is in the tile at all."""
    column = (targets - words.start)[:, None]
    inside = (column >= 0) & (column < width)
    return column * inside, inside


def _scan_vocabulary(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: LogitShape, differentiate: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A running softmax. Gives log-probs, entropies, log normalisers, and d logprob / d hidden if it is asked for."""
    top = hidden.new_full((len(hidden), 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    total, moment, chosen, chosen_slope = (torch.zeros_like(top) for _ in range(4))
    rivals = hidden.new_zeros((len(hidden), hidden.shape[1] * differentiate), dtype=torch.float32)
    logit_room, mass_room = _tile_room(hidden, weight), _tile_room(hidden, weight)
    for words, tile_weight in _weight_tiles(weight, shape):
        logits, slope = shape.logits(hidden, tile_weight, None if bias is None else bias[words], logit_room)
        column, inside = _find_targets(targets, words, logits.shape[1])
        chosen += logits.gather(1, column) * inside
        new_top = torch.maximum(top, logits.amax(1, keepdim=True))
        shift, top = top - new_top, new_top
        decay = shift.exp()
        masses = torch.exp(logits.sub_(top), out=mass_room[: logits.numel()].view_as(logits))
        moment = decay * (moment + shift * total) + logits.mul_(masses).sum(1, keepdim=True)
        total = decay * total + masses.sum(1, keepdim=True)
        if differentiate:
            chosen_slope += inside if slope is None else slope.gather(1, column) * inside
            # The target's own term is added last, in float32: in bf16 it would drown its rivals when p is near 1.
            masses.scatter_(1, column, masses.gather(1, column) * ~inside)
            _add_product(rivals.mul_(decay), masses if slope is None else masses.mul_(slope), tile_weight, shape)
    normaliser = top + total.log()
    logprobs = (chosen - top) - total.log()
    if differentiate:
        rivals = shape.gain * (-logprobs.expm1() * chosen_slope * weight[targets].to(shape.dtype) - rivals / total)
    return logprobs[:, 0], (total.log() - moment / total)[:, 0], normaliser, rivals


class _TokenLogprobs(torch.autograd.Function):
    """The forward pass also finds the gradient for the hidden states, so a frozen head's logits are made only once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shape: LogitShape,
        grad: bool,
        in_place: bool,
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden.to(shape.dtype)
        parts = [
            _scan_vocabulary(hidden[rows], weight, bias, targets[rows], shape, grad)
            for rows in _slices(len(hidden), _tile_size(hidden)[0])
        ]
        logprobs, entropies, normalisers, directions = map(torch.cat, zip(*parts, strict=True))
        ctx.shape, ctx.owner = shape, weight if in_place else None
        ctx.save_for_backward(hidden, weight, bias, targets, normalisers, directions)
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalisers, directions = ctx.saved_tensors
        shape, upstream = ctx.shape, grads[0][:, None]
        if not ctx.needs_input_grad[1]:
            return upstream * directions, None, None, None, None, None, None
        weight_grad = None if ctx.owner is None else ctx.owner.grad
        if weight_grad is None:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        factor = -shape.gain * upstream
        scaled_hidden, room = (factor * hidden).to(shape.dtype), _tile_room(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for words, tile_weight in _weight_tiles(weight, shape):
                tile_bias = None if bias is None else bias[words]
                for rows in _slices(len(hidden), _tile_size(hidden)[0]):
                    logits, slope = shape.logits(hidden[rows], tile_weight, tile_bias, room)
                    column, inside = _find_targets(targets[rows], words, logits.shape[1])
                    errors = logits.sub_(normalisers[rows]).exp_().scatter_add_(1, column, -inside.float())
                    errors = errors if slope is None else errors * slope
                    _add_product(weight_grad[words], errors.T, scaled_hidden[rows], shape)
                    if bias_grad is not None:
                        bias_grad[words] += factor[rows, 0] @ errors
        if ctx.owner is not None:
            ctx.owner.grad, weight_grad = weight_grad, None
        return upstream * directions, weight_grad, bias_grad, None, None, None, None
