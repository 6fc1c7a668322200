"""The paged cache: who gets blocks, and that a rollout's tokens never depend on it."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from lit_reason.kernels import library
from lit_reason.kernels.devices import CPP, REFERENCE, Backend, backends, release_memory
from lit_reason.kernels.kv_cache import BLOCK_SIZE, KVCache
from lit_reason.kernels.paged import PagedAttention
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.decode_step import Served
from lit_reason.sampling.engine import Engine
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.sampling.scheduler import BlockManager, Scheduler, Sequence
from tests.devices import DEVICE
from tests.model.test_fused import save_narrow_model
from tests.sampling.test_builtin import assert_logprobs_match, requests, sample, tokens_of
from tests.tiny import load_policy

STOPS = frozenset(range(6))


def scheduler_of(blocks, block_size, asked, max_rollouts=512):
    scheduler = Scheduler(BlockManager(blocks, block_size), max_rollouts)
    for index, request in enumerate(asked):
        scheduler.waiting.extend(Sequence.group(request, index))
    return scheduler


def advance(scheduler, steps):
    prefills = scheduler.schedule(steps)
    for sequence in scheduler.running:
        sequence.extend([0] * steps, [0.0] * steps, Sampling(1.0, 1.0, frozenset(), ends_loops=False))
    return prefills


def test_a_group_shares_its_prompts_blocks_and_takes_more_as_it_grows():
    other = np.array([*range(4), 9, 9, 9])  # only its first block is the same
    scheduler = scheduler_of(9, 4, [Request(np.arange(11), (0, 1), 1000), Request(other, (2,), 1000)])
    assert [(each.cached, each.copy) for each in advance(scheduler, 1)] == [(0, None), (10, (3, 4)), (4, None)]
    assert [each.block_table for each in scheduler.running] == [[1, 2, 3], [1, 2, 4], [1, 5]]
    advance(scheduler, 2)
    assert [each.block_table for each in scheduler.running] == [[1, 2, 3, 6], [1, 2, 4, 7], [1, 5, 8]]


def test_32_rollouts_of_4k_decode_together_in_14_gib_under_a_limit_of_32k():
    qwen3_1_7b = Qwen3Config(num_hidden_layers=28, num_key_value_heads=8, head_dim=128)
    assert KVCache.bytes_per_token(qwen3_1_7b, torch.bfloat16) == 28 * 2 * 8 * 128 * 2
    asked = [Request(np.full(96, prompt), tuple(range(8)), 32768) for prompt in range(4)]
    scheduler = scheduler_of(KVCache.blocks_that_fit(qwen3_1_7b, torch.bfloat16, 14 << 30), BLOCK_SIZE, asked)
    for _ in range(4000 // 16):
        advance(scheduler, 16)
    assert [each.length for each in scheduler.running] == [4096] * 32


def engine_for(policy, blocks, max_rollouts=16, backend=None):
    backend = backend or backends(policy.device, policy.dtype, experts=False)[0]
    cache = KVCache(policy.model.config, blocks, policy.dtype, policy.device)
    served = Served(policy.model, policy.dtype, 1.0, None)
    return Engine(served, cache, Sampling(1.0, 0.9, STOPS), backend, max_rollouts, 200)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("lit_reason.kernels.kv_cache.BLOCK_SIZE", 4)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("lora_rank", "burst"), [(0, 1), (0, 3), (2, 1)], ids=["plain", "bursts", "fused"])
def test_a_preempted_rollout_goes_on_with_the_same_tokens(lora_rank, burst, tmp_path, monkeypatch):
    policy, asked = load_policy(save_narrow_model(tmp_path), device=DEVICE, lora_rank=lora_rank), requests(3)
    expected = [group for _, group in sorted(engine_for(policy, 200).run(asked, lambda _: None))]

    monkeypatch.setattr("lit_reason.sampling.engine._PREFILL_CHUNK", 7)
    engine, kept = engine_for(policy, 22), []
    engine.burst, preempt = burst, engine.scheduler.preempt
    engine.scheduler.preempt = lambda sequence: kept.append(len(sequence.tokens)) or preempt(sequence)
    found = [group for _, group in sorted(engine.run(asked, lambda _: None))]
    assert len(kept) > 1 and max(kept) > 7 and len(engine.scheduler.blocks.free) == 22
    assert tokens_of(found) == tokens_of(expected)
    assert_logprobs_match(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), asked, found)


@pytest.mark.usefixtures("small_blocks")
def test_a_request_that_arrives_while_others_run_gets_the_tokens_it_would_get_alone(tiny_llama):
    policy, asked = load_policy(tiny_llama, device=DEVICE), requests(3, 2, limit=12)
    engine, ended = engine_for(policy, 100), []
    for request in asked:
        engine.add_request(request)
        ended += engine.step()
    assert len({sequence.index for sequence in engine.scheduler.running}) > 1 or DEVICE != "cpu"
    while engine.groups:
        ended += engine.step()
    alone = [next(engine_for(policy, 100).run([request], lambda _: None))[1] for request in asked]
    assert tokens_of(group for _, group in sorted(ended)) == tokens_of(alone) and engine.step() == []


def turn(scheduler, prompt, episode, tokens=9):
    """Runs one request to its limit, and gives the tokens that were found in the cache."""
    scheduler.waiting.extend(Sequence.group(Request(np.array(prompt), (0,), tokens, episode=episode), 0))
    [prefill] = advance(scheduler, tokens)
    scheduler.retire()
    return prefill.cached


def test_an_episodes_blocks_outlast_other_requests_and_old_episodes_give_theirs_up():
    scheduler = scheduler_of(100, 4, [])
    turn(scheduler, [1] * 5, episode=0)
    turn(scheduler, [2] * 5, episode=None)
    assert turn(scheduler, [1] * 5 + [0] * 9 + [7] * 3, episode=0) == 12  # the full blocks among 5 + 8 tokens
    for episode in range(3, 60):
        turn(scheduler, [episode] * 5, episode)
    assert scheduler.blocks.available == 100 and len(scheduler.blocks.kept) < 20


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("blocks", "burst"), [(100, 1), (100, 3), (16, 1)])
def test_a_later_turn_gets_the_same_tokens_from_the_blocks_of_the_one_before(tiny_llama, blocks, burst):
    policy = load_policy(tiny_llama, device=DEVICE)
    engine = engine_for(policy, blocks)
    engine.burst = burst
    asked = [replace(request, episode=number) for number, request in enumerate(requests(3, 1, limit=12))]
    for _ in range(2):
        ended = sorted(engine.run(asked, lambda _: None))
        alone = [next(engine_for(policy, 100).run([request], lambda _: None))[1] for request in asked]
        assert tokens_of(group for _, group in ended) == tokens_of(alone)
        asked = [
            replace(request, prompt_tokens=np.concatenate([request.prompt_tokens, rollout.tokens, [30, 31]]))
            for request, (_, [rollout]) in zip(asked, ended, strict=True)
        ]


@pytest.mark.usefixtures("small_blocks")
def test_an_episodes_prompt_is_not_read_from_a_block_that_another_has_taken_since(tiny_llama):
    engine = engine_for(load_policy(tiny_llama, device=DEVICE), 4)
    first = Request(np.arange(20, 27), (0,), 3, episode=0)  # its reply fills the prompt's second block
    other = Request(np.arange(40, 49), (1,), 3, episode=1)  # it takes all but the first block
    before, _, after = (next(engine.run([request], lambda _: None))[1][0] for request in (first, other, first))
    assert after.tokens.tolist() == before.tokens.tolist()
    assert after.logprobs == pytest.approx(before.logprobs, abs=1e-5)


class Unplanned(PagedAttention):
    """The reference, with inputs of fixed shapes."""

    def __init__(self, cache, positions, table):
        plan = PagedAttention.plan(table.cpu().numpy())
        super().__init__(cache, positions, table, *(torch.tensor(part, device=DEVICE) for part in plan))

    @staticmethod
    def plan(block_table):
        return []


@pytest.mark.usefixtures("small_blocks")
def test_the_idle_rows_and_fixed_shapes_of_graphs_change_no_token(tiny_llama, monkeypatch):
    shapes = set()

    def graphed(step):
        return lambda *inputs: shapes.add(tuple(each.shape for each in inputs)) or step(*inputs)

    monkeypatch.setattr("lit_reason.sampling.engine.GraphedStep", graphed)
    policy, found = load_policy(tiny_llama, device=DEVICE), []
    for backend in (REFERENCE, Backend("fixed shapes", lambda: Unplanned, graphs=True)):
        engine = engine_for(policy, 60, max_rollouts=7, backend=backend)
        engine.burst = 3
        found.append(tokens_of(group for _, group in sorted(engine.run(requests(3), lambda _: None))))
    assert found[0] == found[1]
    assert shapes <= {((rows,), (rows,), (rows,), (rows, 50)) for rows in (1, 2, 4, 7)} and len(shapes) > 1


def test_dropping_an_engine_frees_its_cache_at_once(tiny_llama):
    engine = engine_for(load_policy(tiny_llama, device=DEVICE), 4)
    list(engine.run(requests(1, 1, limit=2), lambda _: None))
    keys = weakref.ref(engine.cache.keys[0])
    gc.disable()
    try:
        del engine
        assert keys() is None
    finally:
        gc.enable()


def test_an_engine_that_only_a_cycle_holds_is_gone_before_a_gpus_memory_is_released(tiny_llama, monkeypatch):
    engine = engine_for(load_policy(tiny_llama), 4)
    engine.cycle, keys, alive = engine, weakref.ref(engine.cache.keys[0]), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.append(keys() is not None))
    del engine
    release_memory(torch.device("cuda"))
    assert alive == [False]


class FirstBlockOnly(Unplanned):
    def attend(self, *inputs):
        self.positions = self.positions.clamp(max=BLOCK_SIZE - 1)
        return super().attend(*inputs)


def missing():
    raise ImportError("no such compiler\nand more lines")


def test_fast_paths_that_fail_their_check_are_named_once_and_the_reference_runs(tiny_llama, monkeypatch, caplog):
    policy = load_policy(tiny_llama, device=DEVICE)
    expected = tokens_of(sample(policy, requests(2)))
    broken = [Backend("one", missing), Backend("another", lambda: FirstBlockOnly), REFERENCE]
    monkeypatch.setattr("lit_reason.sampling.builtin.backends", lambda *_: broken)
    sampler = BuiltinSampler()
    assert [tokens_of(sample(policy, requests(2), sampler=sampler)) for _ in range(2)] == [expected] * 2
    (warning,) = (record.message for record in caplog.records if record.message.startswith("Sampling uses"))
    assert warning.startswith("Sampling uses plain torch")
    assert "one (ImportError: no such compiler); another (its log-probs are off by" in warning


def test_a_cache_smaller_than_the_checks_prompt_does_not_cost_the_fast_path(tmp_path, caplog):
    policy, sampler = load_policy(save_narrow_model(tmp_path), lora_rank=2), BuiltinSampler(kv_gib=4e-5)
    with sampler.serving(policy):
        assert (
            sampler._backend == (CPP if library.is_available() else REFERENCE) and "failed its check" not in caplog.text
        )
