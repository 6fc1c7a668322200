"""Each back end's log-probs against the reference's and the trainer's, on prompts from a few tokens to many blocks."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from gpu_checking.qwen3 import engine_for, load_policy, random_requests, save_model, serve
from gpu_checking.tables import print_header, print_row, verdict
from lit_reason.kernels.devices import REFERENCE, Backend, backends
from lit_reason.kernels.kv_cache import BLOCK_SIZE
from lit_reason.model.policy import Policy
from lit_reason.records import Rollout
from lit_reason.rl.micro_batches import TrainingSample, pack, shared_prefix_length
from lit_reason.sampling.decode_step import Served
from lit_reason.sampling.sampler import Sampling

TIMES_THE_NOISE = 3  # both sides round, and merging rounds the weights too
SAMPLED_TOKENS = 24
_NOISE_TOKENS = 512


@torch.no_grad()
def rounding_noise(model: Path, device: torch.device) -> float:
    """The mean distance between bf16's and float32's log-probs. It uses plain transformers, so no fault adds to it."""
    logprobs = []
    for dtype in (torch.float32, torch.bfloat16):
        plain = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        tokens = torch.tensor(np.random.default_rng(0).integers(plain.config.vocab_size, size=_NOISE_TOKENS))
        logits = plain(tokens[None].to(device), use_cache=False).logits[0]
        logprobs.append(logits.float().log_softmax(1))
    wide, narrow = logprobs
    return (wide.exp() * (wide - narrow).abs()).sum(1).mean().item()


class Parity:
    """Call it with the reference first."""

    def __init__(self, policy: Policy, served: Served, longest: int, tolerance: float) -> None:
        self.policy = policy
        self.served = served
        self.tolerance = tolerance
        self.requests = random_requests(policy, [3, BLOCK_SIZE - 2, longest // 4, longest], 3, SAMPLED_TOKENS)

    def __call__(self, backend: Backend) -> list[str]:
        gaps = self._from_the_reference(backend), self._from_the_trainer(backend)
        return [*(f"{gap:.1e}" for gap in gaps), verdict(all(gap <= self.tolerance for gap in gaps))]

    def _from_the_reference(self, backend: Backend) -> float:
        greedy = self._sample(backend, Sampling(0, 1.0, frozenset()))
        if backend == REFERENCE:
            self._reference = greedy
        gaps = []
        for ours, theirs in zip(greedy, self._reference, strict=True):
            # Rounding may swap two close tokens. The top log-prob can still be compared there, but nothing after it.
            same = shared_prefix_length([ours.tokens, theirs.tokens]) + 1
            gaps += list(ours.logprobs[:same] - theirs.logprobs[:same])
        return float(np.abs(gaps).mean())

    @torch.no_grad()
    def _from_the_trainer(self, backend: Backend) -> float:
        """The worst prompt counts, or the short ones would hide a fault that needs many blocks."""
        sampled = self._sample(backend, Sampling(1.0, 0.95, frozenset()))
        prompts = [request.prompt_tokens for request in self.requests for _ in request.seeds]
        samples = [TrainingSample(None, *pair, 1, 1) for pair in zip(prompts, sampled, strict=True)]
        trained, _ = self.policy(pack(samples, self.policy.device), 1.0)
        gaps = trained.cpu().numpy() - np.concatenate([each.logprobs for each in sampled])
        return float(np.abs(gaps).reshape(len(self.requests), -1).mean(1).max())

    def _sample(self, backend: Backend, sampling: Sampling) -> list[Rollout]:
        engine = engine_for(self.policy, self.served, backend, self.requests, sampling)
        groups = dict(engine.run(self.requests, lambda _: None))
        return [rollout for index in sorted(groups) for rollout in groups[index]]


def run(folder: Path, toy: bool) -> bool:
    policy = load_policy(save_model(folder, toy), toy)
    noise = rounding_noise(folder, policy.device)
    title = f"Mean distances between log-probs. They may be {TIMES_THE_NOISE} times bf16's noise of {noise:.1e}."
    print_header(title, "Weights", "Back end", "From the reference", "From the trainer, at worst", "Verdict")
    passed = True
    for weights, merged in (("merged", True), ("unmerged", False)):
        parity = Parity(policy, serve(policy, merged), 128 if toy else 4096, TIMES_THE_NOISE * noise)
        for backend in reversed(backends(policy.device, policy.dtype, experts=False)):
            passed &= print_row([weights, backend.name], parity, backend)
    return passed
