import gc
import weakref
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from lit_reason.errors import UserError
from lit_reason.kernels.devices import BURST
from lit_reason.kernels.kv_cache import KVCache
from lit_reason.records import Rollout
from lit_reason.rl.micro_batches import TrainingSample, pack
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.merged_copy import Room
from lit_reason.sampling.sampler import Request, Sampling
from tests.devices import DEVICE, DTYPE, TOLERANCE
from tests.tiny import load_policy, save_tiny_model

STOPS = frozenset(range(20))  # so that lengths differ widely


def requests(count=5, group_size=3, limit=30, seed=0, shared=6):
    rng = np.random.default_rng(seed)
    start = rng.integers(20, 250, shared)
    return [
        Request(
            np.concatenate([start, rng.integers(20, 250, 1 + 3 * i)]),
            tuple(rng.integers(2**60, size=group_size).tolist()),
            limit - i,
        )
        for i in range(count)
    ]


def sample(policy, asked, temperature=1.0, top_p=1.0, stops=STOPS, burst=None, sampler=None, **options):
    sampler = sampler or BuiltinSampler(**options)
    with patch.dict(BURST, {policy.device.type: burst} if burst else {}), sampler.serving(policy):
        return sampler.sample(asked, Sampling(temperature, top_p, stops), lambda _: None)


def tokens_of(groups):
    return [[rollout.tokens.tolist() for rollout in group] for group in groups]


@torch.no_grad()
def assert_logprobs_match(plain, asked, groups, temperature=1.0, dtype=torch.float32):
    for request, group in zip(asked, groups, strict=True):
        for rollout in group:
            ids = torch.tensor([*request.prompt_tokens, *rollout.tokens])
            logprobs = (plain(ids[None]).logits[0, len(request.prompt_tokens) - 1 : -1] / temperature).log_softmax(1)
            expected = logprobs[range(len(rollout.tokens)), rollout.tokens.tolist()]
            assert rollout.logprobs == pytest.approx(expected.numpy(), abs=TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "mistral", "olmo2", "qwen2", "qwen3"])
def test_it_matches_plain_transformers(model_type, tmp_path):
    changes = {"sliding_window": None, "tie_word_embeddings": model_type == "qwen2"}
    folder, asked = save_tiny_model(tmp_path, model_type, **changes), requests()
    plain = AutoModelForCausalLM.from_pretrained(folder)
    greedy = sample(load_policy(folder, device=DEVICE), asked, temperature=0, max_rollouts=4)
    for request, group in zip(asked, tokens_of(greedy), strict=True):
        prompt = torch.tensor(request.prompt_tokens)[None]
        expected = plain.generate(prompt, max_new_tokens=request.limit, eos_token_id=list(STOPS), pad_token_id=0)
        assert group == [expected[0, prompt.shape[1] :].tolist()] * 3
    sampled = sample(load_policy(folder, DTYPE, DEVICE), asked, temperature=0.7, top_p=0.9, max_rollouts=4)
    assert_logprobs_match(plain, asked, sampled, 0.7, DTYPE)


@pytest.mark.parametrize("merge", [True, False])
def test_bf16_stays_close(tiny_llama, merge):
    groups = sample(load_policy(tiny_llama, torch.bfloat16, DEVICE), requests(), merge=merge)
    assert_logprobs_match(AutoModelForCausalLM.from_pretrained(tiny_llama), requests(), groups, dtype=torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"max_rollouts": 1}, {"max_rollouts": 4}, {"burst": 7}, {"merge": False}, {"kv_gib": 4e-5}]
)
def test_samples_do_not_depend_on_how_they_are_batched(tiny_llama, options):
    policy = load_policy(tiny_llama, device=DEVICE)
    alone = [tokens_of(sample(policy, [request]))[0] for request in requests()]
    assert tokens_of(sample(policy, requests(), **options)) == alone
    assert len({tuple(tokens) for group in alone for tokens in group}) == 15


def test_a_prompt_of_one_token(tiny_llama):
    asked = [Request(np.array([30]), (1, 2), 5), Request(np.array([31, 32]), (3,), 1)]
    groups = sample(load_policy(tiny_llama, device=DEVICE), asked)
    assert [len(group) for group in groups] == [2, 1]
    assert_logprobs_match(AutoModelForCausalLM.from_pretrained(tiny_llama), asked, groups)


@pytest.fixture
def unserved(monkeypatch):
    """Mistral goes through `generate`."""
    monkeypatch.setattr("lit_reason.model.attention.SERVED_MODEL_TYPES", ("llama",))


def test_another_architecture_falls_back_and_says_so(tmp_path, caplog):
    folder, asked = save_tiny_model(tmp_path, "gpt2"), requests(2)
    groups = sample(load_policy(folder, device=DEVICE, lora_rank=2), asked, temperature=0.8)
    assert "falls back" in caplog.text and "gpt2 architecture" in caplog.text
    assert_logprobs_match(AutoModelForCausalLM.from_pretrained(folder), asked, groups, 0.8)
    ahead = [asked[0], replace(asked[1], ahead=True)]
    assert tokens_of(sample(load_policy(folder, device=DEVICE), ahead, 0.8)) == [tokens_of(groups)[0], []]


@pytest.mark.usefixtures("unserved")
@pytest.mark.parametrize("model_type", ["llama", "mistral"], ids=["engine", "generate"])
class TestBothPaths:
    def test_every_stop_token_ends_a_rollout_and_none_is_invented(self, model_type, tmp_path):
        folder = save_tiny_model(tmp_path, model_type)
        policy, asked = load_policy(folder, device=DEVICE), requests(1, 1, limit=8)
        free = sample(policy, asked, stops=frozenset([259]))[0][0]
        assert (len(free.tokens), free.stopped) == (8, False)
        for place in (2, 7):  # a stop in the last allowed place is no truncation
            ended = sample(policy, asked, stops=frozenset([259, int(free.tokens[place])]))[0][0]
            assert (ended.tokens.tolist(), ended.stopped) == (free.tokens[: place + 1].tolist(), True)

    def test_logits_that_are_not_finite_stop_the_run(self, model_type, tmp_path):
        policy = load_policy(save_tiny_model(tmp_path, model_type), device=DEVICE)
        policy.model.get_input_embeddings().weight.data[251] = torch.nan  # no check at start-up reads this token
        with pytest.raises(UserError, match="logits are not finite"):
            sample(policy, [Request(np.array([30, 251]), (1,), 4)])

    def test_the_generation_config_does_not_leak_in(self, model_type, tmp_path):
        folder = save_tiny_model(tmp_path, model_type)
        clean = tokens_of(sample(load_policy(folder, device=DEVICE), requests(2)))
        GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=[257, 258]).save_pretrained(
            folder
        )
        policy = load_policy(folder, device=DEVICE)
        assert policy.source.stop_ids == {257, 258}
        assert tokens_of(sample(policy, requests(2))) == tokens_of(sample(policy, requests(2), merge=False)) == clean


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_rollouts": 4}, {"kv_gib": 1e-4}])
def test_the_fallback_draws_the_same_samples(tmp_path, request, monkeypatch, options):
    folder = save_tiny_model(tmp_path, "mistral")
    expected = tokens_of(sample(load_policy(folder, device=DEVICE), requests()))
    request.getfixturevalue("unserved")
    monkeypatch.setattr("lit_reason.sampling.fallback._FIRST_ROUND", 4)  # so that long rollouts take several rounds
    policy = load_policy(folder, device=DEVICE)
    assert policy.obstacle and tokens_of(sample(policy, requests(), **options)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_rollouts_come_from_the_newest_weights(tiny_llama, lora_rank):
    policy, sampler = load_policy(tiny_llama, device=DEVICE, lora_rank=lora_rank), BuiltinSampler()
    asked = requests(1, group_size=20, limit=1)
    assert tokens_of(sample(policy, asked, sampler=sampler))[0].count([77]) <= 2
    favoured = pack(
        [TrainingSample(None, asked[0].prompt_tokens, Rollout(np.array([77]), np.zeros(1), False), 1, 1)], DEVICE
    )
    optimizer = torch.optim.Adam(policy.trained_parameters().values(), lr=0.02)
    for _ in range(30):
        optimizer.zero_grad()
        (-policy(favoured, 1.0)[0]).sum().backward()
        optimizer.step()
    after = sample(policy, asked, temperature=0, sampler=sampler)[0][0]
    assert after.tokens.tolist() == [77]
    assert after.logprobs[0] == pytest.approx(policy(favoured, 1.0)[0].item(), abs=1e-4)


@pytest.mark.slow
def test_the_compiled_step_draws_the_plain_ones_samples_and_compiles_only_at_start_up(tiny_llama, graphs, caplog):
    sampler, plain = BuiltinSampler(max_rollouts=5, compile=True), AutoModelForCausalLM.from_pretrained(tiny_llama)
    with sampler.serving(load_policy(tiny_llama, device=DEVICE, lora_rank=2)):
        first_copy = weakref.ref(sampler._served.model.model.layers[0].mlp.up_proj.weight)
    gc.collect()
    assert first_copy() is None  # the compiled code must not keep it
    policy = load_policy(tiny_llama, device=DEVICE, lora_rank=2)
    # Each call has a new copy of the weights, a new cache and other lengths.
    for asked, temperature, top_p in [
        (requests(), 0.7, 0.9),
        (requests(1, 1, seed=1, shared=200), 1.0, 1.0),
        (requests(2, seed=2, shared=70), 0.6, 0.5),
        (requests(3, 1, seed=3), 0, 1.0),
    ]:
        groups = sample(policy, asked, temperature, top_p, burst=4, sampler=sampler)
        assert tokens_of(groups) == tokens_of(sample(policy, asked, temperature, top_p))
        assert_logprobs_match(plain, asked, groups, temperature or 1)
        assert len(graphs) == 4  # the model, and the draw in three ways
    assert "failed its check" not in caplog.text


def test_float16_samples_close_to_float32_from_a_cache_of_half_the_size(tiny_llama):
    policy, sampler = load_policy(tiny_llama, device=DEVICE, lora_rank=2), BuiltinSampler(float16=True, kv_gib=0.01)
    groups = sample(policy, requests(), sampler=sampler)
    assert_logprobs_match(AutoModelForCausalLM.from_pretrained(tiny_llama), requests(), groups, dtype=torch.float16)
    with sampler.serving(policy):
        assert {weight.dtype for weight in sampler._served.model.parameters()} == {torch.float16}
        assert sampler._blocks_that_fit() == int(0.01 * 2**30 / (64 * 128)) - 1  # a token has 64 numbers
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}


def test_a_model_that_overflows_float16_samples_in_float32(tiny_llama, caplog):
    policy = load_policy(tiny_llama, device=DEVICE)
    policy.model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    assert tokens_of(sample(policy, requests(2), float16=True)) == tokens_of(sample(policy, requests(2)))
    assert "Sampling uses float32" in caplog.text


@pytest.mark.parametrize(
    ("free", "copy", "kib", "merges"),
    [
        (18.3, 2.6, 112, True),  # Qwen3-1.7B with LoRA on 24 GB
        (7.0, 12.2, 56, False),  # a 7B model there
        (63.0, 12.2, 56, True),  # and on 80 GB
        (14.0, 5.2, 144, False),  # it would cost over 40% of the cache
        (6.9, 0.9, 112, False),  # one long rollout would no longer fit
    ],
)
def test_a_copy_is_made_unless_it_takes_much_of_a_scarce_cache(free, copy, kib, merges):
    room = Room(free * 2**30, "cuda", copy * 2**30, kib * 1024, kib * 1024)
    assert BuiltinSampler().chooses_copy(fused=False, sharded=False, room=room) == merges


@pytest.mark.parametrize("options", [{}, {"max_rollouts": 4}, {"burst": 7}, {"kv_gib": 2e-4}])
def test_requests_ahead_go_on_to_the_tokens_that_they_would_get_at_once(tiny_llama, options):
    policy, stops = load_policy(tiny_llama, device=DEVICE), frozenset(range(8))
    own, later = requests(1, limit=12), requests(2, limit=40, seed=1)
    whole = tokens_of(sample(policy, own + later, stops=stops))
    first, *begun = sample(policy, own + [replace(each, ahead=True) for each in later], stops=stops, **options)
    assert tokens_of([first]) == whole[:1]
    assert any(0 < len(each.tokens) <= 14 and not each.stopped for group in begun for each in group)
    for limit in (40, 5):  # the budget may have moved
        going_on = [replace(each, limit=limit, begun=tuple(group)) for each, group in zip(later, begun, strict=True)]
        at_once = [replace(each, limit=limit) for each in later]
        groups, expected = (sample(policy, asked, stops=stops, **options) for asked in (going_on, at_once))
        assert tokens_of(groups) == tokens_of(expected)
        assert [each.stopped for each in groups[0]] == [each.stopped for each in expected[0]]


def test_a_cache_too_small_for_one_rollout_names_the_cure(tiny_llama):
    with pytest.raises(UserError, match=r"raise --sampler\.kv_gib"):
        sample(load_policy(tiny_llama), requests(), kv_gib=1e-6)


def test_a_new_cache_holds_zeros_and_takes_no_memory_on_a_cpu(tiny_llama):
    config, before = AutoConfig.from_pretrained(tiny_llama), psutil.Process().memory_info().rss
    cache = KVCache(config, 1 << 16, torch.bfloat16, torch.device("cpu"))  # 512 MiB
    assert not any(tensor[5:7].any() for tensor in (*cache.keys, *cache.values))
    assert psutil.Process().memory_info().rss - before < 1 << 26
