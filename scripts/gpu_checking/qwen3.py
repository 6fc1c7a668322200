"""A random model of Qwen3-1.7B's shape with a LoRA adapter, and engines that decode with it."""

from pathlib import Path

import numpy as np
import torch
import transformers
from benchmarking.random_model import fit_tokenizer

from lit_reason.kernels.devices import Backend
from lit_reason.kernels.kv_cache import BLOCK_SIZE, KVCache
from lit_reason.model.policy import Policy
from lit_reason.model.source import read_source
from lit_reason.sampling.decode_step import Served
from lit_reason.sampling.engine import Engine
from lit_reason.sampling.merged_copy import merged_copy
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.settings import PolicySettings

_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
FULL = (151_936, 2048, 6144, 28, 16, 128)
TOY = (1024, 64, 128, 1, 4, 16)


def device_of(toy: bool) -> torch.device:
    return torch.device("cpu") if toy else torch.device("cuda", 0)


def save_model(folder: Path, toy: bool) -> Path:
    sizes = dict(zip(_NAMES, TOY if toy else FULL, strict=True))
    tokenizer = fit_tokenizer(["A few words."], sizes["vocab_size"])
    config = transformers.Qwen3Config(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"] // 2,
        max_position_embeddings=40_960,
        initializer_range=sizes["hidden_size"] ** -0.5,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with device_of(toy):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load_policy(model: Path, toy: bool, compiled: bool | None = None) -> Policy:
    settings = PolicySettings(str(model), lora_rank=16, compile=compiled)
    policy = Policy(read_source(str(model)), settings, dtype=torch.bfloat16, device=device_of(toy))
    for name, weight in policy.trained_parameters().items():
        if "lora_B" in name:  # it starts at 0, which would hide a path that leaves the adapter out
            torch.nn.init.normal_(weight, std=0.05)
    return policy


def serve(policy: Policy, merged: bool) -> Served:
    model = merged_copy(policy, prepack=False) if merged else policy.model
    return Served(model, torch.float32 if merged else policy.dtype, policy.scorer.scale, policy.scorer.cap)


def random_requests(policy: Policy, lengths: list[int], group_size: int, limit: int) -> list[Request]:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(policy.model.config.vocab_size, size=length) for length in lengths]
    return [Request(prompt, tuple(rng.integers(2**60, size=group_size).tolist()), limit) for prompt in prompts]


def engine_for(policy: Policy, served: Served, backend: Backend, requests: list[Request], sampling: Sampling) -> Engine:
    """It has room for every request at once."""
    rows = sum(len(request.seeds) for request in requests)
    longest = max(len(request.prompt_tokens) + request.limit for request in requests)
    cache = KVCache(policy.model.config, rows * (3 + longest // BLOCK_SIZE), policy.dtype, policy.device)
    return Engine(served, cache, sampling, backend, rows, longest)
