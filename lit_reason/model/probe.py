"""A few tokens through a model's own forward pass, which ours must agree with."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from lit_reason.kernels.linear import matmul
from lit_reason.model.source import ModelSource
from lit_reason.records import MicroBatch

_TEXT = "A shelf holds 3 rows of 14 jars, and 9 jars are sold. How many are left?"
_TOKENS = 12
_TINY, _HUGE = 2.0**-20, 2.0**40  # logits that a soft cap leaves alone, and flattens
MAX_GAP = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}  # mean distances of log-probs, in nats


class PlainPass(NamedTuple):
    logprobs: Tensor
    scale: float  # the model's logits are cap * tanh(scale * x / cap), where x is its head's output
    cap: float | None


def probe_batch(source: ModelSource, device: torch.device, copies: int = 1) -> MicroBatch:
    """One rollout after a prompt of two tokens, from so many copies of a short text."""
    ids = source.tokenizer.encode(_TEXT)[: min(_TOKENS, source.context_window, source.rope_switch or _TOKENS)]
    ids *= copies
    tokens, places = torch.tensor(ids, device=device), torch.arange(len(ids), device=device)
    return MicroBatch(tokens, places, (2, len(ids) - 2), ((), (0,)), places[1:-1], tokens[2:], (len(ids) - 2,))


def plain_pass(model: PreTrainedModel, batch: MicroBatch) -> PlainPass:
    """The last place predicts no target, so it is free to show what the model does to its head's output."""

    def plant(_: object, __: object, output: Tensor) -> Tensor:
        output = output.float()
        output[0, -1, :2] = output.new_tensor([_TINY, _HUGE])
        return output

    # Another last token changes the earlier log-probs only if the model is not causal.
    tokens = torch.cat([batch.tokens[:-1], batch.tokens[1:2]])
    with model.get_output_embeddings().register_forward_hook(plant):
        logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
    tiny, huge = logits[-1, :2].tolist()
    logprobs = logits[batch.logit_indices].log_softmax(1).gather(1, batch.targets[:, None])[:, 0]
    return PlainPass(logprobs, tiny / _TINY, huge if huge < tiny / _TINY * _HUGE / 2 else None)


class InFloat32(TorchFunctionMode):
    """Lets a plain model compute in float32 on matrices that stay in 16 bits, with no float32 copy of them."""

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Iterable[Any] = (), kwargs: Any = None) -> Any:
        result = (_linear if func is F.linear else func)(*args, **kwargs or {})
        return result.float() if func is F.embedding else result


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = inputs.new_empty(*inputs.shape[:-1], len(weight))
    matmul(output.flatten(0, -2), inputs.flatten(0, -2), weight.T)
    return output if bias is None else output + bias
