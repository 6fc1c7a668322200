"""The arithmetic floor: the FLOPs that a step needs, over the rate at which this machine multiplies matrices."""

import time
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedConfig

from benchmarking.workloads import Workload
from lit_reason.kernels import library
from lit_reason.kernels.linear import multiply


def needed_flops(
    config: PreTrainedConfig, workload: Workload, groups: Sequence[tuple[int, Sequence[int]]], trains: bool = True
) -> int:
    """Matrix products only, for groups of (prompt length, rollout lengths).

    A prompt counts once for its group and the head only for sampled tokens. Nothing is padded or recomputed, and
    LoRA's own thin matrices are left out.
    """
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    queries, keys = config.num_attention_heads * head_width, config.num_key_value_heads * head_width
    layer = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    inputs = outputs = pairs = 0
    for prompt, lengths in groups:
        inputs += prompt + sum(length - 1 for length in lengths)  # a rollout's last token is never an input
        outputs += sum(lengths)
        pairs += _causal_pairs(prompt) + sum((length - 1) * prompt + _causal_pairs(length - 1) for length in lengths)
    weights = 2 * (inputs * config.num_hidden_layers * layer + outputs * config.hidden_size * config.vocab_size)
    attention = 4 * pairs * config.num_hidden_layers * queries
    forward = weights + attention
    if not trains:
        return forward
    backward = (1 if workload.lora_rank else 2) * weights + 2 * attention  # frozen weights need no gradient
    return (workload.sampled + 1 + (workload.kl > 0)) * forward + backward


def _causal_pairs(tokens: int) -> int:
    return tokens * (tokens + 1) // 2


def matrix_rate(device: str) -> float:
    """FLOPs a second in the best of several large products, in the type that the trainers compute in."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1536, torch.float32)
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
    ways: list[Callable[[], object]] = [lambda: torch.mm(left, right.T, out=product)]
    if device == "cpu" and library.is_available():  # torch's own leaves AVX-512 unused on AMD's processors
        ways.append(lambda: multiply(product, left, right.T))
    seconds = []
    for way in ways * 8:
        start = time.perf_counter()
        way()
        product[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
