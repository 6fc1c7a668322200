"""Our advantages, loss and gradients against TRL's GRPOTrainer, on the same rollouts.

TRL takes each batch through its own rewards, advantages, padding, reference and loss; we take it through the Learner.
A step has two updates. The weights are moved between them, so the first is on-policy and the second is not.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lit_reason.ranks import Ranks
from lit_reason.records import Rollout
from lit_reason.rl.advantages import advantages
from lit_reason.rl.losses import Loss
from lit_reason.rl.micro_batches import TrainingSample, pack, samples_of
from lit_reason.settings import OptimSettings
from lit_reason.step.learner import Learner
from lit_reason.step.stages import Stages
from tests.tiny import load_policy
from tests.updating import updater_for

trl = pytest.importorskip("trl")

TEMPERATURE, BUDGET = 0.7, 24
PROMPTS = ["Add: 2 + 3", "Add: 10 + 200 + 3000", "Add: 7"]
LENGTHS = np.array([[1, 3, 8, 20], [24, 2, 11, 5], [4, 9, 6, 13]])
REWARDS = np.array([[1.0, 0.0, 0.25, 1.1], [-1.0, 1.0, 1.125, -1.5], [0.5, 0.5, 0.5, 0.5]])  # the last is tied

# Ours, and TRL's name for the same. By default TRL also weights KL by the ratio, which GRPO's paper does not.
VARIANTS = {
    "grpo": (Loss(), {"loss_type": "grpo"}),
    "grpo-kl": (Loss(kl=0.3), {"loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False}),
    "dapo": (Loss(clip_high=0.28, average="token"), {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr-grpo": (Loss(average="budget", divide_by_std=False), {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        Loss(ratio="rollout", clip_low=0.03, clip_high=0.04),
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.04},
    ),
}


@torch.no_grad()
def move(model, seed):
    """The same stand-in for an update in both trainers. AdamW's own would magnify rounding in tiny gradients."""
    generator = torch.Generator().manual_seed(seed)
    for _, parameter in sorted(model.named_parameters()):
        parameter += 0.015 * torch.randn(parameter.shape, generator=generator)


def take_gradients(model):
    gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


def make_groups(policy):
    rng, groups = np.random.default_rng(0), []
    for text, lengths in zip(PROMPTS, LENGTHS, strict=True):
        prompt, rollouts = np.array(policy.source.tokenizer.encode(text), np.int32), []
        for length in lengths:
            tokens = rng.integers(256, size=length, dtype=np.int32)
            if length < BUDGET:
                tokens[-1] = policy.source.tokenizer.eos_token_id  # which is the padding token too
            sample = TrainingSample((0, 0), prompt, Rollout(tokens, np.zeros(length), False), 0.0, 0.0)
            with torch.no_grad():
                logprobs = policy(pack([sample], policy.device), TEMPERATURE)[0].numpy()
            rollouts.append(Rollout(tokens, logprobs, stopped=length < BUDGET))
        groups.append(SimpleNamespace(prompt_tokens=prompt, rollouts=rollouts, lengths=lengths))
    return groups


def learn_with_ours(policy, loss, groups, advantage):
    """Each update's loss and gradients, and the share of tokens that were clipped."""
    losses, updates = [], []

    def backward(value):
        losses.append(value.item())
        value.backward()

    class Recorder(torch.optim.SGD):
        def step(self):
            updates.append((sum(losses), take_gradients(policy.model)))
            losses.clear()
            move(policy.model, seed=2)

    updater = updater_for(Recorder(policy.model.parameters()), max_grad_norm=1e9)
    updater.module.manual_backward = backward
    optim = OptimSettings(prompts_per_update=len(groups), micro_batch_tokens=48, max_grad_norm=1e9)
    learner = Learner(updater, policy, loss, optim, TEMPERATURE, Ranks(), Stages())
    _, metrics = learner.learn(samples_of(groups * 2, advantage * 2), BUDGET)
    return updates, metrics["train/clip_fraction"]


def learn_with_trl(folder, options, groups, output):
    """Each update's loss and gradients, the advantages, and the shares of tokens clipped below and above."""
    from datasets import Dataset

    class GivenRollouts(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            assert prompt_ids == [group.prompt_tokens.tolist() for group in groups for _ in group.rollouts]
            return [rollout.tokens.tolist() for group in groups for rollout in group.rollouts], None, None

    def reward(**_):
        return REWARDS.flatten().tolist()

    config = trl.GRPOConfig(
        output_dir=str(output),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        num_generations=LENGTHS.shape[1],
        per_device_train_batch_size=LENGTHS.size,
        num_iterations=2,
        max_completion_length=BUDGET,
        temperature=TEMPERATURE,
        **options,
    )
    trainer = GivenRollouts(str(folder), reward, config, Dataset.from_dict({"prompt": PROMPTS}))
    trainer.current_gradient_accumulation_steps = 1
    move(trainer.model.train(), seed=1)
    batch = trainer._generate_and_score_completions([{"prompt": p} for p in PROMPTS for _ in range(LENGTHS.shape[1])])
    updates = []
    for _ in range(2):
        loss = trainer.compute_loss(trainer.model, batch)
        loss.backward()
        updates.append((loss.item(), take_gradients(trainer.model)))
        move(trainer.model, seed=2)
    clipped = [trainer._metrics["train"][f"clip_ratio/{side}_mean"][-1] for side in ("low", "high")]
    return updates, batch["advantages"].numpy(), clipped


@pytest.mark.parametrize("variant", VARIANTS)
def test_advantages_loss_and_gradients_match_trl(variant, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL reports each use
    loss, options = VARIANTS[variant]
    policy = load_policy(tiny_llama, reference=loss.kl > 0)
    move(policy.model, seed=1)  # away from the reference, so that KL has a gradient
    groups = make_groups(policy)
    advantage = [advantages(rewards, loss.divide_by_std) for rewards in REWARDS]

    ours, our_clipped = learn_with_ours(policy, loss, groups, advantage)
    theirs, their_advantage, their_clipped = learn_with_trl(tiny_llama, options, groups, tmp_path)

    np.testing.assert_allclose(np.concatenate(advantage), their_advantage, atol=1e-6)
    assert min(their_clipped) > 0, "both clips must bind, or this test would not see them"
    assert our_clipped > 0
    for (our_loss, our_gradients), (their_loss, their_gradients) in zip(ours, theirs, strict=True):
        assert our_loss == pytest.approx(their_loss, abs=2e-6)
        assert all(gradient.abs().max() > 1e-4 for gradient in their_gradients.values())
        torch.testing.assert_close(our_gradients, their_gradients, rtol=1e-4, atol=2e-6)
