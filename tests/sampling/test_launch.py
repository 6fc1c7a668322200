"""What a launch asks of vLLM, and how its processes are looked after. `test_real_vllm.py` starts real ones."""

import copy
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from filelock import FileLock
from transformers import AutoConfig

from lit_reason.client.replicas import Call
from lit_reason.errors import CleanStop, UserError
from lit_reason.sampling.sampler import Workload
from lit_reason.sampling.vllm import VllmSampler
from lit_reason.sampling.vllm_launch import Gpu, Launch, Needs, head_counts, shards_for, trainers_gpu
from tests.fake_vllm import save_program
from tests.processes import wait_until, working_in
from tests.runs.workshop import start_process
from tests.tiny import load_policy

GIB = 2**30
ABOUT = Call("/version", read=dict, method="GET")


@pytest.fixture
def program(tmp_path):
    yield save_program(tmp_path)
    wait_until(lambda: not working_in(tmp_path), 10)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GIB))


def opened(sampler, model, **workload):
    sampler.servers.open(load_policy(model), Workload(**workload))
    return sampler.servers


def launching(program, **options):
    return VllmSampler(launch=str(program), folder=str(program.parent / "handed"), **options)


def test_flags_follow_the_run(tiny_llama, program, four_gpus):
    policy = load_policy(tiny_llama, lora_rank=9)
    needs, trainers = Needs.of(policy, 1025, learns=True), [Gpu.of(0, 0.5), Gpu.of(1, 0.45)]
    shared = Launch(str(program), None, None, "--seed '1'").servers(policy, needs, trainers, Path("vllm.log"))
    assert [(each.variables["CUDA_VISIBLE_DEVICES"], each.log.name) for each in shared] == [
        ("4", "vllm.log"),
        ("5", "vllm-1.log"),
    ]
    assert shared[0].port != shared[1].port
    assert shared[1].command[:5] == [
        str(program),
        "serve",
        str(tiny_llama),
        "--host=127.0.0.1",
        f"--port={shared[1].port}",
    ]
    assert shared[1].command[-3:] == ["--gpu-memory-utilization=0.45", "--seed", "1"]
    assert {"--max-model-len=2048", "--max-lora-rank=16", "--enable-sleep-mode"} < set(shared[1].command)

    policy = load_policy(tiny_llama)
    (own,) = Launch(str(program), [2, 3], 2, "").servers(policy, Needs.of(policy, None, True), trainers, Path("log"))
    assert own.variables["CUDA_VISIBLE_DEVICES"] == "6,7"
    assert {"--tensor-parallel-size=2", "--gpu-memory-utilization=0.90", "--max-model-len=auto"} < set(own.command)
    assert not {"--enable-sleep-mode", "--enable-lora"} & set(own.command)
    with pytest.raises(UserError, match="names a GPU that trains"):
        Launch(str(program), [1, 2], None, "").servers(policy, needs, trainers, Path("log"))


def test_lora_is_served_in_16_bits_on_a_gpu(tiny_llama, program, four_gpus):
    def dtype(lora_rank, gpus):
        policy, launch = load_policy(tiny_llama, lora_rank=lora_rank), Launch(str(program), gpus, None, "")
        (server,) = launch.servers(policy, Needs.of(policy, 9, learns=True), [], Path("log"))
        return next(word.removeprefix("--dtype=") for word in server.command if word.startswith("--dtype="))

    assert [dtype(4, [0]), dtype(4, None), dtype(0, [0])] == ["auto", "float32", "float32"]


def test_a_shared_gpu_keeps_room_for_what_learning_will_add(four_gpus, monkeypatch):
    frozen, trained = (torch.empty(n * GIB // 4, device="meta") for n in (10, 5))
    policy = SimpleNamespace(device=torch.device("cuda", 1), parameters=lambda: [frozen, trained.requires_grad_()])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (63 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 15 * GIB)
    assert trainers_gpu(policy, learns=True) == Gpu("5", 80 * GIB, pytest.approx((63 - 15 - 8) / 80))
    assert trainers_gpu(policy, learns=False).share == pytest.approx((63 - 8) / 80)


def test_a_replica_gets_the_fewest_gpus_that_hold_the_model_with_ease():
    gpus = [Gpu(str(index), 80 * GIB, 0.9) for index in range(8)]
    assert [shards_for(gpus, 64, 8, size * GIB, 8 * GIB) for size in (15, 64, 140, 400)] == [1, 2, 4, 8]
    assert shards_for(gpus, 28, 4, 200 * GIB, 0) == 4  # 8 does not divide the heads
    assert shards_for(gpus[:5], 40, 8, 61 * GIB, 8 * GIB) == 1  # 5 divides the heads, but not those of keys and values
    assert shards_for(gpus, 16, 2, 140 * GIB, 0) == 4  # two GPUs then hold each of those
    with pytest.raises(UserError, match=r"needs 80.0 GiB .* can have 72.0: .* --sampler.gpus"):
        shards_for(gpus[:1], 64, 8, 72 * GIB, 8 * GIB)


def test_heads_are_counted_though_layers_differ():
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16}
    mixed = AutoConfig.for_model("gemma4_text", **heads, num_global_key_value_heads=4, attention_k_eq_v=True)
    assert [head_counts(each) for each in (AutoConfig.for_model("llama", **heads), mixed)] == [(32, 16), (32, 4)]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"launch": "no-such-vllm"}, "there is no program 'no-such-vllm'"),
        ({"urls": "localhost:1"}, "--sampler.launch=false"),
        ({"gpus": [4]}, "of the 4 visible ones"),
        ({"args": "--host 0.0.0.0"}, "takes no address"),
        ({"args": "'"}, "as for a shell"),
        ({"launch": False, "gpus": [1]}, "set --sampler.launch"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(program, four_gpus, options, cure):
    with pytest.raises(UserError, match=cure):
        VllmSampler(**{"launch": str(program)} | options)


def test_lag_is_refused_only_on_a_shared_gpu(program, four_gpus):
    launching(program).check_lag(torch.device("cpu"))
    launching(program, gpus=[3]).check_lag(torch.device("cuda"))
    with pytest.raises(UserError, match=r"cannot run at once on one GPU: .* --sampler.gpus"):
        launching(program).check_lag(torch.device("cuda"))


def test_a_server_has_its_own_environment_and_lasts_while_it_is_enough(tiny_llama, program, monkeypatch):
    for name in ("MASTER_PORT", "VLLM_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "1")
    with launching(program) as sampler:
        seen = [opened(sampler, tiny_llama, longest=lambda n=n: n).replicas.ask(ABOUT) for n in (900, 20, 1500)]
        assert len(working_in(program.parent)) == 2
    assert seen[0]["pid"] == seen[1]["pid"] != seen[2]["pid"]
    assert {"MASTER_PORT", "VLLM_API_KEY", "HF_TOKEN"} & seen[0]["env"].keys() == {"HF_TOKEN"}
    assert not working_in(program.parent)
    assert not any((program.parent / "handed").iterdir())


def test_a_failed_start_shows_its_cause_and_a_slow_one_can_be_stopped(tiny_llama, program):
    cause = r"did not start \(ValueError: No available memory for the cache blocks.\): see .*vllm.log"
    with pytest.raises(UserError, match=cause), launching(program, args="--fail") as sampler:
        opened(sampler, tiny_llama, folder=program.parent)
    assert "Engine core initialization failed" in (program.parent / "vllm.log").read_text()
    with pytest.raises(UserError, match=r"within 0.3 s"), launching(program, args="--hang", timeout=0.3) as sampler:
        opened(sampler, tiny_llama)
    (ranks := Workload().ranks).stop_signal = signal.SIGTERM
    with pytest.raises(CleanStop, match="SIGTERM"), launching(program, args="--hang") as sampler:
        opened(sampler, tiny_llama, ranks=ranks)


@pytest.mark.parametrize("deaths", [2, 3])
def test_a_server_that_dies_is_started_again_but_not_for_ever(tiny_llama, program, deaths):
    pids = []

    def work():
        pids.append(servers.replicas.ask(ABOUT)["pid"])
        if len(pids) <= deaths:
            server = psutil.Process(pids[-1])
            (server if len(pids) % 2 else server.parent()).kill()
            wait_until(lambda: not working_in(program.parent), 10)
        return servers.replicas.ask(ABOUT)["pid"]

    with launching(program) as sampler:
        servers = opened(sampler, tiny_llama)
        if deaths == 3:
            with pytest.raises(UserError, match=r"after 3 tries, vLLM has ended \(Killed by signal 9\)"):
                servers.surviving(work, lambda: None, None)
        else:
            assert servers.surviving(work, lambda: None, None) == pids[-1]
    assert len(set(pids)) == 3


def test_a_rank_still_meets_the_others_while_one_of_them_restarts_the_server(tiny_llama, program):
    with launching(program) as sampler:
        servers = opened(sampler, tiny_llama)
        other_rank = FileLock(servers.folder / "lock")
        other_rank.acquire()
        # An evaluation's ranks meet inside `waiting`, so the other one goes on only when this one calls it.
        assert servers.surviving(lambda: "sampled", other_rank.release, None) == "sampled"


def test_a_dead_replica_does_not_keep_the_others_awake(tiny_llama, program, four_gpus):
    def pid(control):
        return control.replicas.ask(ABOUT, control.url)["pid"]

    with launching(program, gpus=[0, 1]) as sampler:
        servers = opened(sampler, tiny_llama)
        (_, dead), alive = servers.each(pid).items()
        (keeper := psutil.Process(dead).parent()).terminate()
        wait_until(lambda: keeper.status() == psutil.STATUS_ZOMBIE, 10)
        assert servers.each_alive(pid) == dict([alive])
        assert len(servers.surviving(lambda: servers.each(pid), lambda: None, None)) == 2


def test_a_rank_that_outlives_the_first_starts_no_server(tiny_llama, program):
    with launching(program) as sampler:
        first = opened(sampler, tiny_llama)
        second = copy.copy(first)
        first.close()
        with pytest.raises(UserError, match="a rank has ended"):
            second.surviving(lambda: None, lambda: None, None)
        assert not working_in(program.parent)


def _launch_and_die(program, model):
    opened(launching(program, args="--deaf"), model)
    assert len(working_in(program.parent)) == 2
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_nothing_outlives_a_killed_trainer_though_it_ignores_sigterm(tiny_llama, program):
    trainer = start_process(_launch_and_die, program, tiny_llama)
    wait_until(lambda: trainer.exitcode is not None)
    assert trainer.exitcode == -signal.SIGKILL
    wait_until(lambda: not working_in(program.parent), 30)
    assert not any((program.parent / "handed").iterdir())
