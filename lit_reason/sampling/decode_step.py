"""One decode step: from each row's last token to its next one. It never waits for the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_reason.kernels.compiler import compiled
from lit_reason.kernels.cuda_graphs import Step
from lit_reason.kernels.kv_cache import KVCache
from lit_reason.kernels.paged import PagedAttention
from lit_reason.model.attention import Attend
from lit_reason.sampling.drawing import draw, draw_from, masses_of
from lit_reason.sampling.sampler import Sampling


class Served(NamedTuple):
    """A model as the sampler runs it. Its logits are cap * tanh(scale * x / cap), where x is its head's output."""

    model: PreTrainedModel
    autocast: torch.dtype  # float32 turns it off
    scale: float
    cap: float | None

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.model.base_model(input_ids=tokens, position_ids=positions, attend=attend, use_cache=False)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden).float()
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def plain_step(served: Served, sampling: Sampling, attention: type[PagedAttention], cache: KVCache) -> Step:
    def step(tokens: Tensor, uniforms: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor]:
        logits = _next_logits(served, attention, cache, tokens, *tables)
        return draw(logits, uniforms, sampling.temperature, sampling.top_p)

    return step


def compiled_step(served: Served, sampling: Sampling, attention: type[PagedAttention], cache: KVCache) -> Step:
    """The model compiles once, for any sizes above 1. The draw does at most three times: greedy, plain and top-p."""
    next_masses = compiled(_next_masses, fullgraph=True)
    next_tokens = compiled(draw_from, fullgraph=True)
    greedy = not sampling.temperature
    # As numbers, each new value would be compiled again.
    temperature = torch.tensor(float(sampling.temperature or 1), device=cache.device)
    top_p = torch.tensor(sampling.top_p, device=cache.device) if sampling.top_p < 1 and not greedy else None
    _of_any_length(*cache.keys, *cache.values)

    def step(tokens: Tensor, uniforms: Tensor, positions: Tensor, table: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        uniforms = uniforms.clone()  # the compiler would tie a view to the shape of its base
        _of_any_length(tokens, uniforms, positions, table)
        torch._dynamo.maybe_mark_dynamic(table, 1)
        masses = next_masses(temperature, served, attention, cache, tokens, positions, table)
        _of_any_length(masses)
        return next_tokens(masses, None if greedy else uniforms, top_p)

    return step


def _next_logits(
    served: Served, attention: type[PagedAttention], cache: KVCache, tokens: Tensor, positions: Tensor, *tables: Tensor
) -> Tensor:
    hidden = served.hidden(tokens[:, None], positions[:, None], attention(cache, positions, *tables))
    return served.logits(hidden[:, 0])


def _next_masses(temperature: Tensor, *inputs: Any) -> Tensor:
    return masses_of(_next_logits(*inputs), temperature)


def _of_any_length(*tensors: Tensor) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
