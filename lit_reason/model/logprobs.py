"""Log-probs and entropy from hidden states, one tile of the [tokens x vocabulary] logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_reason.kernels.linear import matmul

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
    # Add the head's gradient straight into `weight.grad`, which saves a tensor of its size. Autograd does not see
    # that, so it suits only a tied head: the embedding's gradient comes later, and sets off DDP's hook.
    in_place: bool = False

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A tile's logits, and the slope of the cap where there is one."""
        logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
        matmul(logits, hidden, weight.T)
        logits = logits if bias is None else logits.add_(bias)
        if self.cap is None:
            return (logits if self.gain == 1 else logits.mul_(self.gain)), None
        squashed = logits.mul_(self.scale / self.cap).tanh_()
        return squashed * (self.cap / self.temperature), 1 - squashed**2

    @property
    def gain(self) -> float:
        return self.scale / self.temperature


def token_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: LogitShape
) -> tuple[Tensor, Tensor]:
    """[C] log-probs of the targets and [C] entropies, from [C, width] hidden states. Entropy has no gradient."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _TokenLogprobs.apply(hidden, weight, bias, targets, shape)


def _slices(total: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, total, size))


def tile_size(device: torch.device) -> tuple[int, int]:
    return _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE


def _weight_tiles(weight: Tensor, shape: LogitShape) -> Iterator[tuple[slice, Tensor]]:
    """The head's rows, narrowed to the type of the products. `matmul` widens them by itself."""
    for words in _slices(len(weight), tile_size(weight.device)[1]):
        yield words, weight[words] if shape.dtype == torch.float32 else weight[words].to(shape.dtype)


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
    grad_hidden = hidden.new_zeros((len(hidden), hidden.shape[1] * differentiate), dtype=torch.float32)
    for words, tile_weight in _weight_tiles(weight, shape):
        logits, slope = shape.logits(hidden, tile_weight, None if bias is None else bias[words])
        column, inside = _find_targets(targets, words, logits.shape[1])
        chosen += logits.gather(1, column) * inside
        new_top = torch.maximum(top, logits.amax(1, keepdim=True))
        shift, top = top - new_top, new_top
        decay = shift.exp()
        masses = logits.sub_(top).exp()
        moment = decay * (moment + shift * total) + logits.mul_(masses).sum(1, keepdim=True)
        total = decay * total + masses.sum(1, keepdim=True)
        if differentiate:
            chosen_slope += inside if slope is None else slope.gather(1, column) * inside
            # The target's own term is added last, in float32: in bf16 it would drown the others when p is near 1.
            masses.scatter_(1, column, masses.gather(1, column) * ~inside)
            masses = masses if slope is None else masses.mul_(slope)
            matmul(grad_hidden.mul_(decay), masses.to(shape.dtype), tile_weight, add=True)
    normaliser = top + total.log()
    logprobs = (chosen - top) - total.log()
    if differentiate:
        own_term = -logprobs.expm1() * chosen_slope * weight[targets].to(shape.dtype)
        grad_hidden = shape.gain * (own_term - grad_hidden / total)
    return logprobs[:, 0], (total.log() - moment / total)[:, 0], normaliser, grad_hidden


class _TokenLogprobs(torch.autograd.Function):
    """The forward pass also finds the gradient for the hidden states, so a frozen head's logits are made only once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: LogitShape
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden.to(shape.dtype)
        parts = [
            _scan_vocabulary(hidden[rows], weight, bias, targets[rows], shape, ctx.needs_input_grad[0])
            for rows in _slices(len(hidden), tile_size(hidden.device)[0])
        ]
        logprobs, entropies, normalisers, grad_hidden = map(torch.cat, zip(*parts, strict=True))
        ctx.shape = shape
        ctx.owner = weight if shape.in_place else None
        ctx.save_for_backward(hidden, weight, bias, targets, normalisers, grad_hidden)
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalisers, grad_hidden = ctx.saved_tensors
        shape = ctx.shape
        upstream = grads[0][:, None]
        if not ctx.needs_input_grad[1]:
            return upstream * grad_hidden, None, None, None, None
        weight_grad = None if ctx.owner is None else ctx.owner.grad
        if weight_grad is None:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        factor = -shape.gain * upstream
        scaled_hidden = (factor * hidden).to(shape.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for words, tile_weight in _weight_tiles(weight, shape):
                tile_bias = None if bias is None else bias[words]
                for rows in _slices(len(hidden), tile_size(hidden.device)[0]):
                    logits, slope = shape.logits(hidden[rows], tile_weight, tile_bias)
                    column, inside = _find_targets(targets[rows], words, logits.shape[1])
                    errors = logits.sub_(normalisers[rows]).exp_().scatter_add_(1, column, -inside.float())
                    errors = errors if slope is None else errors * slope
                    matmul(weight_grad[words], errors.T.to(shape.dtype), scaled_hidden[rows], add=True)
                    if bias_grad is not None:
                        bias_grad[words] += factor[rows, 0] @ errors
        if ctx.owner is not None:
            ctx.owner.grad, weight_grad = weight_grad, None
        return upstream * grad_hidden, weight_grad, bias_grad, None, None
