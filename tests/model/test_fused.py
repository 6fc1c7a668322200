"""Fused layers on 16-bit weights against PEFT on a float32 model."""

import copy

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lit_reason.kernels import library
from lit_reason.model.fused import FUSED_MODEL_TYPES
from lit_reason.rl.micro_batches import pack
from lit_reason.sampling.builtin import BuiltinSampler
from tests.model.test_shared_prefix import LESSONS, plain_logprobs
from tests.runs.workshop import save_trained_adapter
from tests.sampling.test_builtin import assert_logprobs_match, requests, sample, tokens_of
from tests.tiny import load_policy, save_tiny_model

pytestmark = pytest.mark.skipif(not library.is_supported(), reason="the kernels are for Linux on x86")
BATCHES = [pack(LESSONS[part], torch.device("cpu")) for part in (slice(1), slice(1, 3), slice(3, None))]


def save_narrow_model(folder, model_type="llama", dtype=torch.bfloat16, **changes):
    save_tiny_model(folder, model_type, **{"sliding_window": None} | changes)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:  # they start at 1, which would hide a dropped one
            weight.normal_(1, 0.2)
    model.to(dtype).save_pretrained(folder)
    return folder


def plain_model(base, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval() if adapter else model


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", FUSED_MODEL_TYPES)
def test_samples_logprobs_and_gradients_are_the_plain_models(model_type, checkpointing, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_SMALL", 1024)  # so that tiny tensors too come from malloc
    changes = {"llama": {"attention_bias": True, "mlp_bias": True}, "qwen2": {"tie_word_embeddings": True}}
    changes["smollm3"] = {"no_rope_layers": [1, 0]}
    dtype = torch.float16 if model_type == "mistral" else torch.bfloat16
    base = save_narrow_model(tmp_path / "base", model_type, dtype, **changes.get(model_type, {}))
    adapter = save_trained_adapter(base, tmp_path / "adapter")
    plain = plain_model(base, adapter)
    policy = load_policy(adapter, lora_rank=4, activation_checkpointing=checkpointing)
    assert policy.fused and not BuiltinSampler().merges(policy)
    assert {w.dtype for w in policy.parameters() if w.dim() == 2 and not w.requires_grad} == {dtype}

    sampled = sample(policy, requests(limit=6), temperature=0.7, max_rollouts=4)
    assert_logprobs_match(plain, requests(), sampled, 0.7)
    for merge in (True, False):
        assert tokens_of(sampled) == tokens_of(sample(policy, requests(limit=6), temperature=0.7, merge=merge))

    found = []
    for logprobs, _ in policy.scorer.in_turn(BATCHES, 1.0):
        logprobs.square().sum().backward()
        found.append(logprobs)
    expected = plain_logprobs(plain)
    expected.square().sum().backward()
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-4, rtol=0)
    assert (gradients(policy) - gradients(plain)).norm() < 1e-4 * gradients(plain).norm()


@pytest.mark.parametrize("targets", [None, ["v_proj"], ["down_proj"], ["layers.1.self_attn.q_proj"]])
def test_a_new_adapter_on_any_layers_learns_and_the_reference_stays(targets, tmp_path):
    base = save_narrow_model(tmp_path)
    policy = load_policy(base, reference=True, lora_rank=2, lora_targets=targets)
    optimizer, before = torch.optim.SGD(policy.trained_parameters().values(), lr=0.01), []
    for logprobs, _ in policy.scorer.in_turn(BATCHES, 1.0):
        (-logprobs.sum()).backward()
        before.append(logprobs.detach())
    optimizer.step()
    assert sum(logprobs.sum() for logprobs, _ in policy.scorer.in_turn(BATCHES, 1.0)) > torch.cat(before).sum() + 1e-3
    assert torch.equal(torch.cat(policy.reference_logprobs(BATCHES, 1.0)), torch.cat(before))
    merged = plain_model(base)
    merged.load_state_dict(dict(policy.merged_weights()))
    assert_logprobs_match(merged, requests(2), sample(policy, requests(2)))


def test_a_copy_of_a_used_policy_reads_its_own_weights(tmp_path):
    policy = load_policy(save_narrow_model(tmp_path), lora_rank=2)
    before, twin = policy(BATCHES[0], 1.0)[0], copy.deepcopy(policy)
    for weight in policy.parameters():
        weight.data.zero_()
    assert torch.equal(twin(BATCHES[0], 1.0)[0], before)


def test_a_layer_stores_no_output_of_a_norm_or_an_activation(tmp_path):
    policy = load_policy(save_narrow_model(tmp_path), lora_rank=2, activation_checkpointing=False)
    tokens, stored = len(BATCHES[0].tokens), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: stored.append(tensor.shape), lambda _: None):
        policy(BATCHES[0], 1.0)
    assert stored.count((tokens, 64)) == 2 * 2  # the gate and its partner
    assert stored.count((tokens, 32)) == 2 * 3  # the stream before each norm, and attention's output


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({"dtype": torch.float32}, {}),
        ({"hidden_act": "gelu"}, {}),
        ({"model_type": "olmo2"}, {}),
        ({"model_type": "mistral", "sliding_window": 4}, {}),
        ({}, {"lora_rank": 0}),
        ({}, {"nf4": True}),
        ({}, {"dtype": torch.bfloat16}),
    ],
)
def test_anything_else_keeps_its_own_layers(saved, loaded, tmp_path):
    policy = load_policy(save_narrow_model(tmp_path, **saved), **{"lora_rank": 2} | loaded)
    assert not policy.fused and BuiltinSampler().merges(policy)


@pytest.mark.parametrize("merge", [None, False])
@pytest.mark.slow
def test_the_decode_step_is_compiled_only_for_a_merged_copy(merge, tmp_path, graphs):
    policy, sampler = load_policy(save_narrow_model(tmp_path), lora_rank=2), BuiltinSampler(merge=merge, compile=True)
    asked = requests(1, 1, limit=4)
    assert tokens_of(sample(policy, asked, sampler=sampler)) == tokens_of(sample(policy, asked))
    assert bool(graphs) == (merge is None)


def test_int16_changes_the_log_probs_of_fused_layers_only_a_little(tmp_path):
    policy = load_policy(save_narrow_model(tmp_path), lora_rank=2)
    exact, rounded = (sample(policy, requests(limit=6), temperature=0, int16=int16) for int16 in (False, True))
    assert tokens_of(rounded) == tokens_of(exact)
    exact, rounded = (np.concatenate([each.logprobs for own in groups for each in own]) for groups in (exact, rounded))
    assert 0 < np.abs(rounded - exact).max() < 0.01
