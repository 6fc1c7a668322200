"""The layers of the learning pass through torch.compile, which fuses their norms, rotations and activations.

All layers share the compiled code, which fits any number of tokens. Attention stays outside it: see `attention.py`.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lit_reason.kernels.compiler import compiled, first_line
from lit_reason.model.loading import decoder_layers
from lit_reason.model.scorer import Scorer
from lit_reason.records import MicroBatch

log = logging.getLogger(__name__)

# The compiler lays out its kernels for the first length that it sees, and would take one that equals a width for fixed.
PROBE_COPIES = 47
_MAX_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of an output or a gradient, as a share of its norm


def compile_layers(scorer: Scorer, probe: MicroBatch) -> bool:
    """Compile, if each layer then gives its plain output and gradients.

    Each layer is checked in a hook, where FSDP has its weights whole. So no rank's fault can upset another rank.
    """
    log.info("Compiling the layers for learning, which may take minutes. --policy.compile=false skips it.")
    faults: list[str] = []

    def check(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> None:
        try:
            if not faults and not (error := _error(layer, args[0], args[1:], kwargs)) <= _MAX_ERROR[scorer.dtype]:
                faults.append(f"an output or a gradient is off by {error:.0%}")
        except torch.OutOfMemoryError:
            raise
        except Exception as raised:  # a compiler or a driver may raise anything
            faults.append(first_line(raised))

    with ExitStack() as hooks, torch.no_grad():
        for layer in decoder_layers(scorer):
            layer.forward = functools.partial(_forward, layer, layer.forward)
            hooks.enter_context(layer.register_forward_hook(check, prepend=True, with_kwargs=True))
        scorer(probe, 1.0)
    if faults:
        log.warning(f"Learning is not compiled, which is slower, since torch.compile failed its check ({faults[0]}).")
    return not faults


def _forward(layer: nn.Module, plain: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only the scorer asks for the compiled code. A sampler may run the same layers in its own way."""
    if not kwargs.get("compiled"):
        return plain(hidden, *args, **kwargs)
    if torch.is_grad_enabled() and not hidden.requires_grad:  # or under LoRA the first layer would be compiled apart
        hidden = hidden.detach().requires_grad_()
    return compiled(type(layer).forward, dynamic=True)(layer, hidden, *args, **kwargs)


def _error(layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """The most by which a pass with gradients, or one without, differs from its plain form."""
    tracked = hidden.detach().requires_grad_()
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    direction = torch.arange(hidden.numel(), device=hidden.device).cos().view_as(hidden)

    def results(**how: bool) -> list[Tensor]:
        scored = layer.forward(hidden, *args, **kwargs | how)
        with torch.enable_grad():
            output = layer.forward(tracked, *args, **kwargs | how)
        with torch.autocast(hidden.device.type, enabled=False):
            gradients = torch.autograd.grad(output, [tracked, *trained], direction.to(output), materialize_grads=True)
        parts = [[scored], [output], gradients[:1], gradients[1:]]
        return [torch.cat([each.flatten().float() for each in part]) for part in parts if part]

    pairs = zip(results(), results(compiled=True), strict=True)
    return torch.stack([(found - plain).norm() / plain.norm() for plain, found in pairs]).max().item()
