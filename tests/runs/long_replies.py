"""Training on long replies without the time that it takes to sample them."""

from contextlib import contextmanager

import lightning as L
import numpy as np
import torch

from lit_reason import BudgetEnforcer, OptimSettings, ProblemDataModule, ReasoningModule, RolloutSettings
from lit_reason.records import Rollout
from lit_reason.rl.losses import Loss
from lit_reason.rl.micro_batches import TrainingSample, pack
from lit_reason.sampling.sampler import Sampler
from tests.tiny import read_metrics, save_tiny_model


class RandomLetters(Sampler):
    """Both precisions get the same replies, so their rates differ only by rounding."""

    @contextmanager
    def serving(self, policy):
        self.policy = policy
        yield

    def sample(self, requests, sampling, progress):
        return [[self._rollout(request, seed, sampling) for seed in request.seeds] for request in requests]

    @torch.no_grad()
    def _rollout(self, request, seed, sampling):
        tokens = np.random.default_rng(seed).integers(64, 90, request.limit).astype(np.int32)
        sample = TrainingSample(None, request.prompt_tokens, Rollout(tokens, tokens, True), 0, 0)
        logprobs, _ = self.policy(pack([sample], self.policy.device), sampling.temperature)
        return Rollout(tokens, logprobs.cpu().numpy(), stopped=True)


def share_of_a(completions, **_):
    return [text.count("a") / len(text) for text in completions]


def learning_rates(folder, length, precision, steps):
    L.seed_everything(0, verbose=False)
    model = save_tiny_model(folder / "model", max_position_embeddings=length + 100)
    module = ReasoningModule(
        model,
        task=share_of_a,
        lora_rank=4,
        sampler=RandomLetters(),
        rollout=RolloutSettings(group_size=2),
        optim=OptimSettings(target_kl=0.6),
        loss=Loss(average="token"),
        budget=BudgetEnforcer(tokens=length),
        output=folder / precision,
    )
    rows = [{"prompt": f"Write {number}."} for number in range(8)]
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = L.Trainer(max_steps=steps, precision=precision, devices=1, enable_model_summary=False, **options)
    trainer.fit(module, ProblemDataModule(train=rows, val=None, prompts_per_step=1))
    return [row["train/lr"] for row in read_metrics(module.run.path)]
