"""The vLLM sampler against a stand-in server that generates from what it was sent."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lit_reason.errors import CleanStop, UserError
from lit_reason.rl.micro_batches import TrainingSample, pack
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.sampling.vllm import VllmSampler
from tests.tiny import load_policy, save_tiny_model
from tests.vllm_server import Refusal, at, servers

REQUESTS = [Request(np.array([1, 2, 3]), (1, 2**63 - 1, 3), 4), Request(np.array([7, 8]), (1, 5), 2)]
SAMPLING = Sampling(0.7, 1.0, frozenset(range(200, 260)))
both_kinds = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture
def start():
    with servers() as start:
        yield start


@pytest.fixture
def connect(tmp_path, start):
    def connect(*replicas, keep=False, **options):
        options = {"folder": str(tmp_path / "handed"), "patience": 0.2} | options
        sampler = VllmSampler([replica.url for replica in replicas], **options)
        sampler.connect("any")
        return held.enter_context(sampler) if keep else sampler

    with ExitStack() as held:
        yield connect


@torch.no_grad()
def nudged(policy, size=0.05):
    for weight in policy.trained_parameters().values():
        weight += size * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return policy


def trained(folder, lora, **settings):
    return nudged(load_policy(folder, lora_rank=4 * lora, **settings))


def sample(sampler, policy, sampling=SAMPLING):
    with sampler.serving(policy):
        return sampler.sample(REQUESTS, sampling, lambda finished: None)


def tokens(groups):
    return [[rollout.tokens.tolist() for rollout in group] for group in groups]


@torch.no_grad()
def gaps(policy, groups):
    pairs = zip(REQUESTS, groups, strict=True)
    samples = [
        TrainingSample(None, request.prompt_tokens, rollout, 0, 0) for request, group in pairs for rollout in group
    ]
    ours = policy(pack(samples, policy.device), SAMPLING.temperature)[0].numpy()
    return np.abs(ours - np.concatenate([sample.rollout.logprobs for sample in samples]))


@pytest.mark.slow
@both_kinds
def test_every_replica_serves_each_version_and_nothing_is_left(tiny_llama, start, connect, tmp_path, lora):
    replicas = [start(tiny_llama, lora), start(tiny_llama, lora, tensor_parallel_size=2)]
    policy, first_run = trained(tiny_llama, lora), connect(*replicas)
    for sampler in (first_run, first_run, connect(*replicas)):
        assert gaps(policy, sample(sampler, nudged(policy))).max() < 1e-4
    path, field = ("/v1/load_lora_adapter", "lora_name") if lora else ("/update_weight_version", "new_version")
    names, others = ({body[field] for body in replica.bodies(path)} - {"default"} for replica in replicas)
    assert names == others
    assert len(names) == 3
    assert all(replica.bodies("/v1/completions") and not replica.adapters for replica in replicas)
    assert not list((tmp_path / "handed").iterdir())


@pytest.mark.parametrize(
    ("model", "settings"),
    [({"model_type": "qwen2", "tie_word_embeddings": True}, {}), ({}, {"lora_rank": 4, "nf4": True})],
    ids=["tied", "qlora"],
)
def test_tied_and_4_bit_weights_go_whole(start, connect, tmp_path, model, settings):
    folder = save_tiny_model(tmp_path / "model", **model)
    policy = nudged(load_policy(folder, **settings))
    assert gaps(policy, sample(connect(start(folder)), policy)).max() < 1e-3


def test_unquantised_weights_are_not_sent_into_a_model_that_is_stored_quantised(tiny_llama, start, connect):
    server = start(tiny_llama, lora=True, quantization="fp8")
    full, adapted = (trained(tiny_llama, lora) for lora in (False, True))
    sample(connect(server), full)  # the server quantises what it loads
    server.log.clear()
    for policy in (full, adapted):
        policy.source.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(UserError, match=r"is stored quantised.* add --config lora"):
        sample(connect(server), full)
    assert not server.bodies("/collective_rpc")
    assert gaps(adapted, sample(connect(server), adapted)).max() < 1e-4


@pytest.mark.parametrize(("copied", "quantization", "warned"), [(True, "fp8", 1), (True, None, 0), (False, "fp8", 0)])
def test_a_server_that_may_hold_a_quantised_copy_gets_a_warning(
    tiny_llama, start, connect, tmp_path, caplog, copied, quantization, warned
):
    served = shutil.copytree(tiny_llama, tmp_path / "copy") if copied else tiny_llama
    sample(connect(start(served, quantization=quantization)), trained(tiny_llama, lora=False))
    assert caplog.text.count("If it serves a quantised copy") == warned


def test_an_adapter_that_changed_its_base_goes_whole(tiny_llama, start, connect, tmp_path):
    config = LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights="olora")
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), config).save_pretrained(tmp_path / "olora")
    policy = trained(tmp_path / "olora", lora=True)
    assert gaps(policy, sample(connect(start(tiny_llama, lora=True)), policy)).max() < 1e-3


def test_a_stored_copy_of_a_tied_head_is_refused_only_where_vllm_keeps_it_apart(start, connect, tmp_path):
    file = save_tiny_model(tmp_path / "model", tie_word_embeddings=True) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, file, {"format": "pt"})
    staged = start(file.parent, lora=True, pipeline_parallel_size=2)
    full, adapted = (trained(file.parent, lora) for lora in (False, True))
    with pytest.raises(UserError, match=r"tied head .* use --tensor-parallel-size"):
        sample(connect(staged), full)
    for server, policy in ((staged, adapted), (start(file.parent), full)):
        assert gaps(policy, sample(connect(server), policy)).max() < 1e-3


@both_kinds
def test_a_server_that_shares_the_gpu_sleeps_between_two_samplings(tiny_llama, start, connect, lora):
    """On a CPU the real one frees nothing, so it would not mind a wrong order."""
    server, policy = start(tiny_llama, lora, enable_sleep_mode=True), trained(tiny_llama, lora)
    with connect(server) as sampler:
        sample(sampler, policy)
        assert server.asleep == {"weights", "kv_cache"}
        server.log.clear()
        assert gaps(policy, sample(sampler, nudged(policy))).max() < 1e-4
        paths = list(dict.fromkeys(path for path, _ in server.log))
        with pytest.raises(UserError, match="cannot run at once on one GPU"):
            sampler.check_lag(torch.device("cuda"))
    load = "/v1/load_lora_adapter" if lora else "/collective_rpc"
    order = ["/wake_up?tags=weights", load, "/wake_up?tags=kv_cache", "/v1/completions", f"/sleep?level={2 - lora}"]
    assert ([path for path in paths if path in order], paths[-1]) == (order, order[-1])
    assert (server.asleep, server.paused, server.label) == (set(), False, "default")


@pytest.mark.parametrize(("lora", "any_name"), [(False, False), (True, False), (True, True)])
def test_a_restart_gets_the_weights_again_and_changes_no_rollout(tiny_llama, start, connect, caplog, lora, any_name):
    server, policy = start(tiny_llama, lora, VLLM_SKIP_MODEL_NAME_VALIDATION=any_name), trained(tiny_llama, lora)
    sampler = connect(server, start(tiny_llama, lora))
    expected = sample(sampler, policy)
    server.before = at("/v1/completions", 1, server.restart)
    groups = sample(sampler, policy)
    assert tokens(groups) == tokens(expected)
    assert gaps(policy, groups).max() < 1e-4
    assert f"{server.url}/v1 has lost the weights" in caplog.text


@both_kinds
@pytest.mark.parametrize("always_before", ["/v1/completions", "/resume"])
def test_a_server_that_never_keeps_the_weights_is_called_stale(tiny_llama, start, connect, lora, always_before):
    server = start(tiny_llama, lora)
    server.before = lambda path: path == always_before and server.restart()
    with pytest.raises((CleanStop, UserError), match="stale"):
        sample(connect(server), trained(tiny_llama, lora))


def test_one_ignored_update_far_below_bf16_noise_is_caught_and_the_noise_is_not(tiny_llama, start, connect):
    honest, deaf = (start(tiny_llama, dtype=torch.bfloat16, tensor_parallel_size=size) for size in (1, 2))
    sampler, policy = connect(honest, deaf, keep=True), load_policy(tiny_llama)
    noise = gaps(policy, groups := sample(sampler, policy))
    assert 1e-3 < noise.mean() < sampler.max_gap / 2
    sample(sampler, policy)  # unchanged weights are not stale either
    deaf.deaf = True
    assert np.abs(gaps(nudged(policy, 1e-6), groups) - noise).mean() < noise.mean() / 100
    with pytest.raises(CleanStop, match=f"the weights of {deaf.url}/v1 are stale"):
        sample(sampler, policy)
    assert not deaf.paused
    sample(connect(deaf, checksums=False), policy)


def test_a_restart_between_the_reload_and_its_label_is_caught(tiny_llama, start, connect):
    server = start(tiny_llama)
    server.before = at("/update_weight_version", 1, server.restart)
    with pytest.raises(UserError, match="stale"):
        sample(connect(server), trained(tiny_llama, lora=False))


def test_an_adapter_is_not_put_on_another_model(tiny_llama, start, connect, tmp_path):
    server = start(save_tiny_model(tmp_path / "other", seed=1), lora=True)
    with pytest.raises(UserError, match="another model's: 4 of 4 checksums"):
        sample(connect(server), trained(tiny_llama, lora=True))
    assert not server.adapters


def test_an_adapter_is_not_used_on_another_runs_weights_though_no_checksum_is_compared(tiny_llama, start, connect):
    server, policy = start(tiny_llama, lora=True), trained(tiny_llama, lora=True)
    sampler = connect(server, checksums=False, keep=True)
    with sampler.serving(policy):
        sample(connect(server, keep=True), trained(tiny_llama, lora=False))
        with pytest.raises(CleanStop, match="no other run sends it weights"):
            sampler.sample(REQUESTS, SAMPLING, lambda finished: None)
    with pytest.raises(CleanStop, match="another run has replaced the weights"):
        sample(sampler, policy)
    assert not server.adapters


@pytest.mark.parametrize("logprob", [0.5, float("nan")])
def test_impossible_logprobs_are_blamed_on_the_server(tiny_llama, start, connect, logprob):
    server = start(tiny_llama)
    honest = server._completions

    def faulty(**fields):
        reply = honest(**fields)
        reply["choices"][0]["logprobs"]["token_logprobs"][-1] = logprob
        return reply

    server._completions = faulty
    with pytest.raises(CleanStop, match="positive or not finite, so the server is faulty"):
        sample(connect(server), load_policy(tiny_llama))


@both_kinds
def test_a_load_that_cannot_work_ends_soon_and_leaves_the_server_running(tiny_llama, start, connect, caplog, lora):
    def fail(**_):
        raise Refusal(500, "size mismatch")

    server, route = start(tiny_llama, lora), "/v1/load_lora_adapter" if lora else "/collective_rpc"
    server._collective_rpc = server._load_lora_adapter = fail
    with pytest.raises(UserError, match=r"did not load .* must serve the policy's model.*size mismatch"):
        sample(connect(server, patience=20), trained(tiny_llama, lora))
    assert (server.paused, server.label) == (False, "default" if lora else "failed")
    assert len(server.bodies(route)) == (3 if lora else 6)  # its own weights do not load either
    assert ("was not put back as it was, so restart it" in caplog.text) != lora


def test_a_server_that_cuts_replies_short_is_named(tiny_llama, start, connect):
    with pytest.raises(CleanStop, match=r"at 1 of . tokens.* no --override-generation-config"):
        sample(connect(start(tiny_llama, override_max_new_tokens=1)), load_policy(tiny_llama))


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ({"VLLM_SERVER_DEV_MODE": False}, "VLLM_SERVER_DEV_MODE=1"),
        ({"logprobs_mode": "raw_logprobs"}, "--logprobs-mode processed_logprobs"),
        ({"data_parallel_size": 2}, "a server for each replica"),
        ({"enable_lora": False}, "--enable-lora"),
        ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"max_lora_rank": 1}, "--max-lora-rank"),
        ({"lora_target_modules": ["o_proj"]}, "no --lora-target-modules"),
        ({"max_model_len": 6}, "--max-model-len"),
        ({"dtype": torch.bfloat16}, "one --dtype"),
    ],
)
def test_a_replica_that_was_started_wrongly_is_named_with_the_cure(tiny_llama, start, connect, flags, cure):
    replicas = start(tiny_llama, lora=True), start(tiny_llama, lora=True, **flags)
    with pytest.raises((UserError, CleanStop), match=cure):
        sample(connect(*replicas), trained(tiny_llama, lora=True))
    assert not any(replica.bodies("/v1/completions") or replica.adapters for replica in replicas)


@both_kinds
def test_a_folder_that_cannot_be_written_or_seen_is_named(tiny_llama, start, connect, tmp_path, lora):
    server, policy = start(tiny_llama, lora), trained(tiny_llama, lora)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot write .* set --sampler.folder"):
        sample(connect(server, folder=str(tmp_path / "file")), policy)
    server.before = at("/is_sleeping", 1, lambda: shutil.rmtree(tmp_path / "handed"))
    with pytest.raises(UserError, match=r"see --sampler\.folder at the same path"):
        sample(connect(server), policy)
