"""The learner against a plain loop over rollouts, on a plain transformers model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_reason.errors import UserError
from lit_reason.ranks import Ranks
from lit_reason.records import Rollout
from lit_reason.rl.losses import Loss
from lit_reason.rl.micro_batches import TrainingSample, samples_of
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.settings import OptimSettings
from lit_reason.step.learner import Learner
from lit_reason.step.optimizer import build_optimizer
from lit_reason.step.stages import Stages
from tests.groups import make_group
from tests.tiny import load_policy, save_tiny_model
from tests.updating import updater_for

BUDGET, TEMPERATURE, LR = 32, 0.5, 0.01
ADVANTAGES = [np.array([1.0, -0.5]), np.array([0.0, 0.7])]
VARIANTS = {
    "grpo": Loss(kl=0.5),
    "dapo": Loss(average="token", clip_high=0.28),
    "dr_grpo": Loss(average="budget"),
    "gspo": Loss(ratio="rollout"),
}


def learner_for(policy, loss, optimizer=None, **settings):
    """With SGD and no clipping, a change of weights is the gradient."""
    optimizer = optimizer or torch.optim.SGD(list(policy.trained_parameters().values()))
    optim = OptimSettings(**{"lr": LR, "max_grad_norm": 1e9} | settings)
    optimizer.param_groups[0]["lr"] = optim.lr
    return Learner(updater_for(optimizer, optim.max_grad_norm), policy, loss, optim, TEMPERATURE, Ranks(), Stages())


def plain_logprobs(model, prompt, tokens):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(tokens)), tokens.tolist()]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def with_rollouts(prompt, rollouts):
    lengths = np.array([len(rollout.tokens) for rollout in rollouts])
    return replace(make_group([0] * len(rollouts)), prompt_tokens=prompt, rollouts=tuple(rollouts), lengths=lengths)


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
@torch.no_grad()
def groups(plain):
    rng, made = np.random.default_rng(0), []
    for prompt, lengths in ((np.array([1, 2, 3, 4]), (1, 20)), (np.array([1, 2, 9]), (3, 8))):
        replies = [rng.integers(0, 256, length) for length in lengths]
        made.append(
            with_rollouts(prompt, [Rollout(r, plain_logprobs(plain, prompt, r).numpy(), True) for r in replies])
        )
    return made


def plain_update(model, variant, groups, advantages):
    """One SGD step on the published loss. The rollouts' own log-probs are the old and the reference ones."""
    sums, lengths = [], []
    for group, values in zip(groups, advantages, strict=True):
        for rollout, advantage in zip(group.rollouts, values, strict=True):
            moved = plain_logprobs(model, group.prompt_tokens, rollout.tokens) - torch.tensor(rollout.logprobs)
            ratio = (moved.mean() if variant == "gspo" else moved).exp()
            loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28 if variant == "dapo" else 1.2) * advantage)
            kl = (-moved).exp() + moved - 1
            sums.append((loss + (0.5 if variant == "grpo" else 0) * kl).sum())
            lengths.append(len(rollout.tokens))
    sums, lengths = torch.stack(sums), torch.tensor(lengths)
    total = {"dapo": sums.sum() / lengths.sum(), "dr_grpo": sums.mean() / BUDGET}.get(variant, (sums / lengths).mean())
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    total.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("prompts_per_update", [2, 1])
def test_every_micro_batch_split_gives_the_published_gradient(tiny_llama, groups, variant, prompts_per_update):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    start = weights(model)
    for first in range(0, 2, prompts_per_update):
        part = slice(first, first + prompts_per_update)
        plain_update(model, variant, groups[part], ADVANTAGES[part])
    expected = weights(model) - start
    policy = load_policy(tiny_llama, reference=variant == "grpo")
    saved = {name: value.clone() for name, value in policy.trained_state().items()}
    for tokens in (1, 14, 26, 30, 1000):
        policy.load_trained_state(saved)
        learner = learner_for(
            policy, VARIANTS[variant], micro_batch_tokens=tokens, prompts_per_update=prompts_per_update
        )
        metrics = learner.learn(samples_of(groups, ADVANTAGES), BUDGET)[1]
        assert (weights(policy.model) - start - expected).norm() < 1e-3 * expected.norm()
        assert metrics["train/updates"] == 2 // prompts_per_update


class Spy(Loss):
    def per_token(self, inputs):
        new, old, reference, sampler, *_ = inputs
        self.seen = [*getattr(self, "seen", []), torch.stack([new.detach(), old, reference, sampler])]
        return super().per_token(inputs)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_all_four_passes_agree_despite_temperature_top_p_and_dropout(tmp_path, lora_rank):
    folder = save_tiny_model(tmp_path, attention_dropout=0.5)
    policy, sampler = load_policy(folder, reference=True, lora_rank=lora_rank).train(), BuiltinSampler()
    prompts = [np.array([1, 2, 3]), np.array([4, 5])]
    with sampler.serving(policy):
        requests = [Request(prompt, (0, 1), 6) for prompt in prompts]
        sampled = sampler.sample(requests, Sampling(TEMPERATURE, 0.5, frozenset([257])), lambda _: None)
    groups, spy = list(map(with_rollouts, prompts, sampled)), Spy(kl=0.1)
    metrics = learner_for(policy, spy, lr=0, prompts_per_update=1).learn(samples_of(groups, ADVANTAGES), BUDGET)[1]
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = torch.cat([plain_logprobs(model, g.prompt_tokens, r.tokens) for g in groups for r in g.rollouts])
    torch.testing.assert_close(torch.cat(spy.seen, 1), expected.expand(4, -1), atol=1e-4, rtol=0)
    assert (metrics["train/kl"], metrics["train/clip_fraction"]) == (0, 0)
    assert metrics["train/sampler_gap"] < 1e-4


def test_logits_0_and_1_at_half_temperature_give_the_check_value_in_every_pass(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, tie_word_embeddings=False))
    with torch.no_grad():
        for parameter in model.model.layers.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight.fill_(-1)[:2] = torch.tensor([[0], [1 / 32]])
    model.save_pretrained(tmp_path)
    rollout, spy = Rollout(np.array([1, 1]), np.full(2, -0.1269, np.float32), False), Spy(kl=0.1)
    learner = learner_for(load_policy(tmp_path, reference=True), spy, lr=0, prompts_per_update=1)
    learner.learn(samples_of([with_rollouts(np.array([5]), [rollout] * 2)] * 2, ADVANTAGES), BUDGET)
    assert torch.cat(spy.seen, 1).flatten().tolist() == pytest.approx([-0.1269] * 32, abs=1e-4)


def test_entropy_is_exact_and_covers_rollouts_with_no_advantage(tiny_llama, plain, groups):
    entropies = learner_for(load_policy(tiny_llama), Loss()).learn(samples_of(groups, ADVANTAGES), BUDGET)[0]
    assert set(entropies) == {(0, 0), (0, 1), (1, 0), (1, 1)}
    for (index, member), values in entropies.items():
        prompt, tokens = groups[index].prompt_tokens, groups[index].rollouts[member].tokens
        logits = plain(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].detach()
        expected = torch.distributions.Categorical(logits=logits / TEMPERATURE).entropy()
        assert values == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_step_of_ties_or_of_nothing_moves_no_weight(tiny_llama, plain, groups):
    policy = load_policy(tiny_llama, reference=True)
    optimizer = build_optimizer(OptimSettings(weight_decay=0.5), policy)
    learner = learner_for(policy, Loss(kl=0.1), optimizer)
    stale = [
        with_rollouts(g.prompt_tokens, [replace(r, logprobs=r.logprobs - 0.25) for r in g.rollouts]) for g in groups
    ]
    tied, empty = (
        learner.learn(samples_of(stale, [np.zeros(2)] * 2), BUDGET)[1],
        learner.learn(samples_of([], []), BUDGET)[1],
    )
    assert torch.equal(weights(policy.model), weights(plain))
    assert tied["train/updates"] == empty["train/updates"] == 0
    assert tied["train/sampler_gap"] == pytest.approx(0.25, abs=1e-4)
    assert "train/kl" not in tied  # it was not measured
    assert np.isfinite(list(empty.values())).all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_empty_rollout_leaves_everything_finite(tiny_llama, groups, variant):
    empty = Rollout(np.zeros(0, int), np.zeros(0, np.float32), False)
    group = with_rollouts(groups[0].prompt_tokens, [empty, groups[0].rollouts[1]])
    learner = learner_for(load_policy(tiny_llama, reference=True), VARIANTS[variant], micro_batch_tokens=1)
    metrics = learner.learn(samples_of([group], ADVANTAGES[:1]), BUDGET)[1]
    assert np.isfinite(list(metrics.values())).all()
    assert metrics["train/grad_norm"] > 0


def test_a_non_finite_gradient_is_skipped_and_counted(tiny_llama, plain, groups):
    policy = load_policy(tiny_llama)
    metrics = learner_for(policy, Loss()).learn(samples_of(groups[:1], [np.array([np.nan, 1])]), BUDGET)[1]
    assert (metrics["train/updates"], metrics["train/non_finite_updates"]) == (0, 1)
    assert torch.equal(weights(policy.model), weights(plain))


def test_the_gradient_is_clipped(tiny_llama, plain, groups):
    policy = load_policy(tiny_llama)
    learner = learner_for(policy, Loss(), lr=0.25, max_grad_norm=0.1)
    metrics = learner.learn(samples_of(groups, ADVANTAGES), BUDGET)[1]
    assert metrics["train/grad_norm"] > 0.1
    assert (weights(policy.model) - weights(plain)).norm().item() == pytest.approx(0.025, rel=1e-3)


@pytest.mark.parametrize(("size", "expected"), [(4, [3, 2]), (32, [5]), (None, [5])])
def test_updates_are_even_and_never_larger_than_the_step(tiny_llama, groups, size, expected):
    spy = Spy()
    learner = learner_for(load_policy(tiny_llama), spy, prompts_per_update=size)
    learner.learn(samples_of([groups[0]] * 5, [ADVANTAGES[0]] * 5), BUDGET)
    assert [seen.shape[1] / 21 for seen in spy.seen] == expected


def test_bf16_keeps_updates_at_a_rate_of_one_in_a_million(tmp_path, plain, groups):
    save_tiny_model(tmp_path)
    AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).save_pretrained(tmp_path)
    policy = load_policy(tmp_path, dtype=torch.bfloat16)
    optimizer, start = build_optimizer(OptimSettings(), policy), weights(policy.model.model.layers)
    learner_for(policy, Loss(), optimizer, lr=1e-6).learn(samples_of(groups, ADVANTAGES), BUDGET)
    assert (weights(policy.model.model.layers) != start).float().mean() > 0.99
    assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}
    assert torch.equal(policy.model.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("advantages", [ADVANTAGES, [np.zeros(2)] * 2], ids=["learning", "idle"])
def test_a_gap_past_the_samplers_limit_is_refused_before_any_weight_moves(tiny_llama, groups, advantages):
    stale = [
        with_rollouts(group.prompt_tokens, [replace(r, logprobs=r.logprobs - 0.2) for r in group.rollouts])
        for group in groups
    ]
    policy = load_policy(tiny_llama)
    learner, before = learner_for(policy, Loss(), prompts_per_update=1), weights(policy)
    with pytest.raises(UserError, match=r"stale .* in step 1 its log-probs are 0\.2 a token"):
        replace(learner, max_gap=0.19).learn(samples_of(stale, advantages), BUDGET)
    assert torch.equal(weights(policy), before)
    metrics = replace(learner, max_gap=0.21).learn(samples_of(stale, advantages), BUDGET)[1]
    assert metrics["train/sampler_gap"] == pytest.approx(0.2, abs=1e-4)


def test_each_token_has_its_own_advantage_and_masked_ones_get_no_gradient(tiny_llama):
    prompt, tokens = np.array([5, 6]), np.array([7, 8, 9, 10, 11])
    mask, advantage = np.array([True, False, False, True, True]), np.array([1.0, 50, 50, -2, 0.5])
    sample = TrainingSample((0, 0), prompt, Rollout(tokens, np.full(5, np.nan), True), advantage, mask=mask)
    policy, plain = load_policy(tiny_llama), AutoModelForCausalLM.from_pretrained(tiny_llama)
    learner_for(policy, Loss(average="token")).learn([[sample]], BUDGET)
    (-(plain_logprobs(plain, prompt, tokens) * torch.tensor([1, 0, 0, -2, 0.5])).sum() / 3).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])
    torch.testing.assert_close(weights(policy.model), weights(plain) - LR * gradient, atol=1e-6, rtol=0)
